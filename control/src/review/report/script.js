"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const $ = (selector) => document.querySelector(selector);
const PAGE_ROWS = 200;

const exchanges = data.exchanges.map(([id, at, took, kind, line, outcome, status, rule, reason, bytes, tokens, nanos, content]) => (
  { id, at, took, kind, line, outcome, status, rule, reason, bytes, tokens, nanos, content }
));

// Strings become text nodes here, and nowhere is markup built from them.
function element(tag, style, ...children) {
  const made = document.createElement(tag);
  made.className = style;
  made.append(...children);
  return made;
}

function draw(chart, tag, attributes, text = "") {
  const shape = document.createElementNS(chart.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
  shape.textContent = text;
  chart.append(shape);
}

const time = (ms) => (ms < 1000 ? `${ms.toFixed(ms < 10 ? 1 : 0)} ms` : `${(ms / 1000).toFixed(1)} s`);
const size = (bytes) => (bytes < 1024 ? `${bytes} B` : bytes < 2 ** 20 ? `${(bytes / 1024).toFixed(1)} KiB` : `${(bytes / 2 ** 20).toFixed(1)} MiB`);
const dollars = (nanos) => `$${(nanos / 1e9).toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: 6 })}`;
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const sum = (key) => exchanges.reduce((total, exchange) => total + (exchange[key] ?? 0), 0);
const priced = exchanges.some((exchange) => exchange.nanos);

// Rows are made a page at a time, and their content only when they are opened.
function list(section, items, render) {
  const holder = $(`${section} .list`);
  let shown = 0;
  const more = element("button", "");
  more.onclick = () => {
    more.before(...items.slice(shown, (shown += PAGE_ROWS)).map(render));
    more.hidden = shown >= items.length;
    more.textContent = `Show more (${(items.length - shown).toLocaleString("en")} left)`;
  };
  holder.replaceChildren(more);
  more.onclick();
}

function foldable(cells, inside) {
  const row = element("details", "", element("summary", "", ...cells));
  row.addEventListener("toggle", () => row.append(...inside()), { once: true });
  return row;
}

function exchangeRow(exchange) {
  const cells = [
    element("span", "number", `#${exchange.id}`),
    element("span", "number", time(exchange.at)),
    element("span", `wide ${exchange.kind}`, exchange.line),
    element("span", exchange.outcome, `${exchange.status ?? ""} ${exchange.outcome}`),
    element("span", "number", exchange.took === null ? "" : time(exchange.took)),
    element("span", "number", exchange.tokens ? `${exchange.tokens} tok` : size(exchange.bytes)),
  ];
  const titles = ["Request", "Request body", "Response", "Response body"];
  return foldable(cells, () => [
    element("p", "", [exchange.rule && `Under ${exchange.rule}`, exchange.nanos && dollars(exchange.nanos), exchange.reason].filter(Boolean).join(" · ")),
    ...exchange.content.flatMap((place, part) => (place === null ? [] : [element("h3", "", titles[part]), element("pre", "", data.texts[place])])),
  ]);
}

let lowerTexts;
function filter() {
  const [words, kind, outcome] = [$("#search").value.toLowerCase(), $("#kind").value, $("#outcome").value];
  const inTexts = words ? (lowerTexts ??= data.texts.map((text) => text.toLowerCase())).map((text, place) => place > 0 && text.includes(words)) : [];
  const says = (exchange) => `${exchange.line} ${exchange.rule ?? ""} ${exchange.reason ?? ""}`.toLowerCase().includes(words) || exchange.content.some((place) => inTexts[place]);
  const found = exchanges.filter((exchange) => (!kind || exchange.kind === kind) && (!outcome || exchange.outcome === outcome) && (!words || says(exchange)));
  $("#matches").textContent = `${found.length.toLocaleString("en")} of ${count(exchanges.length, "exchange")}`;
  list("#exchanges", found, exchangeRow);
  list("#turns", data.turns.filter(([, , text]) => text.toLowerCase().includes(words)), ([id, role, text]) =>
    element("div", "", element("h3", ["user", "assistant", "error"].includes(role) ? role : "", `${role} · #${id}`), element("pre", "", text)));
}

function charts() {
  const [left, width, height] = [52, 440, 110];
  const end = exchanges.reduce((latest, exchange) => Math.max(latest, exchange.at + (exchange.took ?? 0)), data.duration ?? 1);
  const x = (ms) => left + (ms / end) * width;
  for (const chart of [$("#timeline"), $("#cost")]) {
    chart.setAttribute("viewBox", `0 0 ${left + width + 12} ${height}`);
    for (const [share, anchor] of [[0, "start"], [0.5, "middle"], [1, "end"]]) {
      draw(chart, "text", { x: x(end * share), y: height - 6, "text-anchor": anchor }, time(end * share));
    }
  }
  const lane = (exchange) => (exchange.outcome === "ok" ? exchange.kind : exchange.outcome === "denied" ? "denied" : "failed");
  ["denied", "failed", "model", "http"].forEach((name, row) => {
    draw($("#timeline"), "text", { x: 6, y: 20 + row * 20 }, name);
    // Bars that touch are merged, so their number depends on the width and not on the run.
    const bars = [];
    for (const exchange of exchanges.filter((candidate) => lane(candidate) === name)) {
      const [from, last] = [x(exchange.at), bars.at(-1)];
      const to = Math.max(from + 2, x(exchange.at + (exchange.took ?? 0)) - 1);
      if (last && from <= last.to) last.to = Math.max(last.to, to);
      else bars.push({ from, to });
    }
    for (const { from, to } of bars) draw($("#timeline"), "rect", { x: from, y: 9 + row * 20, width: to - from, height: 14, rx: 2, class: name === "failed" ? "warn" : name });
  });

  const [key, label] = priced ? ["nanos", dollars] : ["tokens", (tokens) => count(tokens, "token")];
  const total = sum(key);
  $("#cost").parentElement.hidden = total === 0;
  $("#cost-title").textContent = `Cost over time: ${label(total)}`;
  const charges = exchanges.filter((exchange) => exchange[key]).map((exchange) => [exchange.at + (exchange.took ?? 0), exchange[key]]).sort((a, b) => a[0] - b[0]);
  const y = (spent) => height - 24 - (spent / (total || 1)) * (height - 36);
  let spent = 0;
  const steps = charges.map(([at, amount]) => `${x(at)},${y(spent)} ${x(at)},${y((spent += amount))}`);
  draw($("#cost"), "polyline", { points: `${x(0)},${y(0)} ${steps.join(" ")} ${x(end)},${y(spent)}`, class: "model" });
}

// One plot over an Episode's units. `scale` maps a value to a share of the height.
function plot(episode, title, ticks, scale, paint) {
  const [left, width, top, height] = [52, 440, 10, 116];
  const chart = $("#timeline").cloneNode(false);
  chart.removeAttribute("id");
  chart.setAttribute("aria-label", title);
  chart.setAttribute("viewBox", `0 0 ${left + width + 12} ${top + height + 24}`);
  const x = (unit) => left + ((unit - 1) / Math.max(1, episode.units - 1)) * width;
  const y = (value) => top + height * (1 - Math.min(1, Math.max(0, scale(value))));
  for (const tick of ticks) draw(chart, "text", { x: left - 8, y: y(tick) + 4, "text-anchor": "end" }, tick.toLocaleString("en", { maximumSignificantDigits: 3 }));
  draw(chart, "text", { x: left, y: top + height + 18 }, "unit 1");
  draw(chart, "text", { x: left + width, y: top + height + 18, "text-anchor": "end" }, `unit ${episode.units}`);
  paint((tag, style, points) => draw(chart, tag, { class: style, points: points.map(([unit, value]) => `${x(unit)},${y(value)}`).join(" ") }));
  return element("figure", "", element("figcaption", "", title), chart);
}

function episodePlots(episode) {
  const estimated = episode.points.filter(([, , totals]) => totals);
  const plots = episode.columns.map((column, place) => {
    const [, distinct, totals] = episode.points.at(-1);
    // Early estimates are so wide that they would flatten everything else.
    const most = Math.max(1, Math.ceil(1.5 * (totals?.[place][1] ?? distinct[place])));
    const total = (end) => estimated.map(([unit, , bands]) => [unit, bands[place][end]]);
    const title = `${column}: ${distinct[place]} found (solid)` + (totals ? `, of an estimated ${Math.round(totals[place][1])} (dashed, with its band)` : "");
    return plot(episode, title, [0, most], (value) => value / most, (shape) => {
      shape("polygon", "band", [...total(0), ...total(2).reverse()]);
      shape("polyline", "estimate", total(1));
      shape("polyline", "found", episode.points.map(([unit, counts]) => [unit, counts[place]]));
    });
  });
  if (episode.threshold && estimated.length) {
    const floor = Math.log(episode.threshold / 4);
    plots.push(plot(episode, "The most that the next unit may add (solid), and the threshold (dashed)", [episode.threshold, 1], (value) => 1 - Math.log(value) / floor, (shape) => {
      shape("polyline", "threshold", [[1, episode.threshold], [episode.units, episode.threshold]]);
      shape("polyline", "found", estimated.map(([unit, , , credit]) => [unit, credit]));
    }));
  }
  return [element("div", "plots", ...plots)];
}

function episodeRow(episode) {
  const cells = [element("span", "wide", `${episode.name} · ${episode.goal}`), element("span", "", episode.end), element("span", "number", count(episode.units, "unit"))];
  const row = foldable(cells, () => (episode.points.length ? episodePlots(episode) : []));
  row.open = episode === data.episodes[0];
  return row;
}

document.title = $("#title").textContent = `${data.name} · run ${data.run}`;
$("#badges").append(
  data.unsealed
    ? element("span", "warn", "not sealed yet")
    : element("span", data.verified ? "good" : "bad", data.verified ? "evidence verified" : "DOES NOT VERIFY"),
  element("span", data.status === "succeeded" ? "good" : "warn", data.status),
  data.replay ? element("span", "warn", `a replay of ${data.replay}, not a live run`) : "",
);
const denied = exchanges.filter((exchange) => exchange.outcome === "denied").length;
const approval = data.facts.find(([label]) => label === "Approval")?.[1];
$("#totals").textContent = [approval, data.duration && time(data.duration), count(exchanges.length, "exchange"), `${denied} denied`, count(sum("tokens"), "token"), priced && dollars(sum("nanos"))].filter(Boolean).join(" · ");
$("#denials ul").append(...data.denials.map(([times, request, reason]) => element("li", "", element("code", "denied", `${times} × ${request}`), ` ${reason}`)));
$("#facts dl").append(...data.facts.flatMap(([label, value]) => [element("dt", "", label), element("dd", "", value)]));
list("#files", data.files, ([name, bytes, digest, place]) =>
  foldable([element("span", "wide", name), element("span", "number", size(bytes))], () => [element("h3", "", digest), element("pre", "", data.texts[place] ?? "")]));
list("#episodes", data.episodes, episodeRow);
for (const [section, items] of [["#episodes", data.episodes], ["#denials", data.denials], ["#charts", exchanges], ["#turns", data.turns], ["#files", data.files]]) {
  $(section).hidden = items.length === 0;
}
for (const control of ["#search", "#kind", "#outcome"]) $(control).oninput = filter;
filter();
charts();
