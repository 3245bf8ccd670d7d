//! The OpenAPI description, made from the table of operations and their types.

use openchia::service::{OPERATIONS, Operation, Problem, ProblemKind};
use schemars::{SchemaGenerator, generate::SchemaSettings};
use serde_json::{Map, Value, json};

use super::api::{EVENTS, status_of};

fn content(kind: &str, schema: impl Into<Value>) -> Value {
    json!({kind: {"schema": schema.into()}})
}

fn responses(success: Value, generator: &mut SchemaGenerator) -> Value {
    let error =
        json!({"type": "object", "required": ["error"], "properties": {"error": generator.subschema_for::<Problem>()}});
    let mut responses = json!({"200": {"description": "Done", "content": success}});
    for kind in ProblemKind::ALL {
        let kinds: Vec<_> = ProblemKind::ALL
            .iter()
            .filter(|other| status_of(**other) == status_of(*kind))
            .map(|it| it.as_str())
            .collect();
        responses[status_of(*kind).as_str()] =
            json!({"description": kinds.join(" or "), "content": content("application/json", error.clone())});
    }
    responses
}

fn describe(operation: &Operation, generator: &mut SchemaGenerator) -> Value {
    let mut input = (operation.input)(&mut SchemaGenerator::default()).to_value();
    let mut required = input["required"].as_array().cloned().unwrap_or_default();
    let (mut parameters, mut in_body) = (Vec::new(), Map::new());
    for (name, mut schema) in input["properties"].as_object().cloned().unwrap_or_default() {
        let is_in_path = operation.path.contains(&format!("{{{name}}}"));
        if !is_in_path && operation.method != "GET" {
            in_body.insert(name, schema);
            continue;
        }
        // An address has no word for null: what is absent is left out.
        if let Some(first) = schema["type"].get(0).cloned() {
            schema["type"] = first;
        }
        let is_required = required.extract_if(.., |other| *other == name).count() > 0;
        let description = schema["description"].as_str().unwrap_or(&name);
        parameters.push(json!({"name": name, "in": if is_in_path { "path" } else { "query" }, "required": is_required, "description": description, "schema": schema}));
    }
    let success = content("application/json", (operation.output)(generator));
    let mut described = json!({"operationId": operation.name, "summary": operation.description, "parameters": parameters, "responses": responses(success, generator)});
    if !in_body.is_empty() {
        let is_required = !required.is_empty();
        (input["properties"], input["required"]) = (in_body.into(), required.into());
        described["requestBody"] = json!({"required": is_required, "content": content("application/json", input)});
    }
    described
}

pub fn description() -> Value {
    let settings = SchemaSettings::draft2020_12()
        .for_serialize()
        .with(|settings| settings.definitions_path = "/components/schemas".into());
    let (mut outputs, mut paths) = (settings.into_generator(), json!({}));
    for operation in OPERATIONS {
        paths[operation.path][operation.method.to_lowercase()] = describe(operation, &mut outputs);
    }
    paths[EVENTS]["get"] = json!({
        "operationId": "follow_logs",
        "summary": "Follow a run: `stdout` and `stderr` events, each a JSON string, and then `end` with its state.",
        "parameters": [{"name": "run", "in": "path", "required": true, "schema": {"type": "string"}}],
        "responses": responses(json!({"text/event-stream": {}}), &mut outputs),
    });
    json!({
        "openapi": "3.1.0",
        "info": {"title": "openchia", "version": openchia::VERSION, "description": "What a run or a package wrote is untrusted data."},
        "security": [{"token": []}],
        "paths": paths,
        "components": {"schemas": outputs.take_definitions(true), "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    })
}
