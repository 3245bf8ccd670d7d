//! Which model API a request is for, and where a route serves it.

use openchia_protocol::{endpoint::Endpoint, keywords, wire::RequestHead};
use url::Url;

use crate::{Broker, local, settings::Route};

keywords!(Api, "a model API" {
    ChatCompletions = "chat_completions",
    Responses = "responses",
    AnthropicMessages = "anthropic_messages",
    Embeddings = "embeddings",
});

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operation {
    pub api: Api,
    path: &'static str,
}

const COUNT_TOKENS: &str = "/messages/count_tokens";
const OPERATIONS: [Operation; 5] = [
    Operation { api: Api::ChatCompletions, path: "/chat/completions" },
    Operation { api: Api::Responses, path: "/responses" },
    Operation { api: Api::AnthropicMessages, path: "/messages" },
    Operation { api: Api::AnthropicMessages, path: COUNT_TOKENS },
    Operation { api: Api::Embeddings, path: "/embeddings" },
];

pub fn is_provider(head: &RequestHead) -> bool {
    let endpoint = head.authority.parse::<Endpoint>().ok();
    let name = endpoint.as_ref().and_then(|endpoint| endpoint.host.name());
    name.is_some_and(super::gate::is_provider)
}

impl Operation {
    pub fn requested(broker: &Broker, head: &RequestHead) -> Option<Self> {
        let operation =
            OPERATIONS.into_iter().find(|known| head.method == "POST" && head.path().ends_with(known.path))?;
        // The host of one of this sandbox's routes is a provider too.
        let is_route = || {
            let (Ok(settings), Ok(endpoint)) = (broker.host.settings(), head.authority.parse::<Endpoint>()) else {
                return false;
            };
            broker
                .authority
                .models
                .keys()
                .flat_map(|slot| settings.routes_for(slot))
                .any(|(_, route)| route.endpoint() == endpoint)
        };
        (local::is_origin(head) || is_provider(head) || is_route()).then_some(operation)
    }

    pub fn of(api: Api) -> Self {
        OPERATIONS.into_iter().find(|known| known.api == api).expect("each API has its operation")
    }

    pub fn is_free(self) -> bool {
        self.path == COUNT_TOKENS
    }

    pub fn has_output(self) -> bool {
        !self.is_free() && self.api != Api::Embeddings
    }

    /// Keeps the base URL's query, which is where Azure wants its version.
    pub fn url(self, route: &Route, head: &RequestHead) -> Url {
        let mut url = route.base_url.clone();
        let base = route.base_url.path().trim_end_matches('/');
        // Anthropic's SDKs take a base URL without the version, and OpenAI's one with it.
        let version = if self.api == Api::AnthropicMessages && !base.ends_with("/v1") { "/v1" } else { "" };
        url.set_path(&format!("{base}{version}{}", self.path));
        if self.api == Api::AnthropicMessages && head.target.ends_with("?beta=true") {
            url.query_pairs_mut().append_pair("beta", "true");
        }
        url
    }
}
