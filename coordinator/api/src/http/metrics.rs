//! `GET /metrics`: the status and the latencies in Prometheus's text format.

use std::fmt;

use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::text::encode_registry;
use prometheus_client::encoding::{DescriptorEncoder, EncodeGaugeValue, MetricEncoder};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;
use terrace_interface::{Status, WorkerStatus};

use crate::error::Error;
use crate::front::Front;

pub async fn metrics(State(front): State<Front>) -> Result<impl IntoResponse, Error> {
    let mut registry = Registry::with_prefix("terrace");
    registry.register_collector(Box::new(Snapshot(front.status().await)));
    let latencies = front.service().map(|service| service.latencies().clone()).unwrap_or_default();
    let help = "From a request's arrival in the queue to its first token";
    registry.register("time_to_first_token_seconds", help, latencies.first_token);
    let help = "From one token of an answer to the next";
    registry.register("time_between_tokens_seconds", help, latencies.between_tokens);
    let mut page = String::new();
    encode_registry(&mut page, &registry).map_err(|error| Error::Internal(error.to_string()))?;
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], page))
}

#[derive(Debug)]
struct Snapshot(Status);

impl Collector for Snapshot {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let mut page = Page(encoder);
        service(&self.0, &mut page)?;
        context(&self.0, &mut page)?;
        work(&self.0, &mut page)
    }
}

fn service(Status { state, workers, requests, .. }: &Status, page: &mut Page) -> fmt::Result {
    page.single("serving", "Whether requests are taken.", u64::from(state.is_serving()))?;
    let mut by_worker = |name, help, value: fn(&WorkerStatus) -> u64| {
        page.family(name, help, "worker", workers.iter().map(|worker| (worker.name.as_str(), value(worker))))
    };
    by_worker("worker_ready", "Whether the worker is ready.", |worker| (worker.state == "ready").into())?;
    by_worker("worker_restarts_total", "Times that the worker was replaced.", |worker| {
        worker.restarts.into()
    })?;
    by_worker("expert_slots", "Experts that the worker has room for.", |worker| worker.slots)?;
    by_worker("experts_resident", "Experts that the worker holds.", |worker| worker.resident)?;
    page.single("requests_running", "Requests that share the windows.", requests.running)?;
    page.single("requests_queued", "Requests that wait for a place.", requests.queued)?;
    let outcomes =
        [("finished", requests.finished), ("failed", requests.failed), ("cancelled", requests.cancelled)];
    page.family("requests_total", "Requests that have ended.", "outcome", outcomes)?;
    page.single("prompt_tokens_total", "Tokens in prompts.", requests.prompt_tokens)?;
    page.single(
        "cached_tokens_total",
        "Tokens in prompts that were not computed again.",
        requests.cached_tokens,
    )?;
    page.single(
        "encoded_images_total",
        "Pictures that the vision tower has encoded.",
        requests.encoded_images,
    )?;
    page.single("generated_tokens_total", "Tokens in answers.", requests.generated_tokens)
}

fn context(Status { kv, prefills, .. }: &Status, page: &mut Page) -> fmt::Result {
    page.single("kv_capacity_tokens", "Tokens that the KV cache has room for.", kv.capacity_tokens)?;
    let help = "Tokens in the KV cache: used by running requests, or cached for later ones.";
    page.family("kv_tokens", help, "state", [("used", kv.used_tokens), ("cached", kv.cached_tokens)])?;
    let pending = prefills.iter().map(|prefill| prefill.total_tokens.saturating_sub(prefill.done_tokens));
    page.single(
        "prefill_pending_tokens",
        "Tokens of running prompts that are yet to be computed.",
        pending.sum(),
    )
}

fn work(Status { experts, windows, timing, .. }: &Status, page: &mut Page) -> fmt::Result {
    let tiers = [("stage", experts.hits), ("peer", experts.peer_hits), ("miss", experts.misses)];
    page.family("expert_uses_total", "Pairs of token and expert, by where the expert was.", "tier", tiers)?;
    page.single("expert_swaps_total", "Experts moved to a card.", experts.swaps)?;
    page.single(
        "expert_file_reads_total",
        "Experts read from the model file after start-up.",
        experts.file_reads,
    )?;
    page.single("windows_total", "Windows run.", windows.total)?;
    page.single("windows_pipelined_total", "Windows started on a predicted token.", windows.pipelined)?;
    page.single(
        "windows_rolled_back_total",
        "Windows whose predicted token was wrong.",
        windows.rolled_back,
    )?;
    page.single("windows_aborted_total", "Windows given up and run again.", windows.aborted)?;
    page.single("drafted_tokens_total", "Draft tokens tried.", windows.drafted)?;
    page.single("accepted_tokens_total", "Draft tokens kept.", windows.accepted)?;
    page.single("decode_windows_total", "Windows that terrace_decode_seconds_total covers.", timing.windows)?;
    let parts = [
        ("stage", timing.stage_ns),
        ("gap", timing.gap_ns),
        ("cpu_busy", timing.cpu_busy_ns),
        ("cpu_wait", timing.cpu_wait_ns),
        ("peer_launch", timing.peer_launch_ns),
        ("peer_wait", timing.peer_wait_ns),
        ("copy_wait", timing.copy_wait_ns),
    ];
    let seconds = parts.map(|(part, ns)| (part, ns as f64 / 1e9));
    page.family("decode_seconds_total", "Time in decode windows. The parts overlap.", "part", seconds)
}

/// A counter keeps `_total` in its description, as this text format has it. OpenMetrics would add it to the samples
/// alone, so every sample is written as a gauge's is: under the name that it is given.
struct Page<'a>(DescriptorEncoder<'a>);

impl Page<'_> {
    fn single(&mut self, name: &str, help: &str, value: u64) -> fmt::Result {
        self.describe(name, help)?.encode_gauge(&value)
    }

    fn family<'a>(
        &mut self,
        name: &str,
        help: &str,
        label: &str,
        samples: impl IntoIterator<Item = (&'a str, impl EncodeGaugeValue)>,
    ) -> fmt::Result {
        let mut family = self.describe(name, help)?;
        samples
            .into_iter()
            .try_for_each(|(key, value)| family.encode_family(&[(label, key)])?.encode_gauge(&value))
    }

    fn describe<'a>(&'a mut self, name: &'a str, help: &str) -> Result<MetricEncoder<'a>, fmt::Error> {
        let kind = if name.ends_with("_total") { MetricType::Counter } else { MetricType::Gauge };
        self.0.encode_descriptor(name, help, None, kind)
    }
}
