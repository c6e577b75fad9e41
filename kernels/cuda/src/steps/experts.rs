//! Routing, and the dispatch of a bank's experts.

use terrace_ids::TableEntry;
use terrace_program::steps::{ExpertGroups, Experts, FeedForward, Route, RoutingRule, Scoring};

use super::product::{ExpertBuffers, ExpertWork, Form};
use crate::args::{Activations, Counters, Item, MOST_LOADS, Pick, Prefetches, Staged, WindowDescriptor};
use crate::lowering::Lowering;
use crate::shared::shared;
use crate::unit::{Source, device_files};
use crate::{Command, Ptr, Unit};

shared! {
    constants {
        /// The threads of `dispatch`: one for each expert or each pair, whichever are more, within these bounds.
        FEWEST_DISPATCH_THREADS = 256;
        MOST_DISPATCH_THREADS = 1024;
    }

    struct RouteArgs {
        /// For `dispatch`, null if the picks are made already.
        logits: Ptr<f32>,
        picks: Ptr<Pick>,
        tokens: u32,
        /// The rest is as in `RoutingRule`. Either pointer may be null.
        bias: Ptr<f32>,
        expert_scales: Ptr<f32>,
        scale: f32,
        renormalizes: u32,
    }

    struct DispatchArgs {
        route: RouteArgs,
        window: Ptr<WindowDescriptor>,
        counters: Ptr<Counters>,
        table: Ptr<TableEntry>,
        bank: u32,
        /// Counted within the pass.
        exchange: u32,
        blob_bytes: u64,
        /// The bank's landing words: the stage's, and the peer's.
        landed: [Ptr<u32>; 2],
        /// Gets the number of tokens for each of the bank's experts.
        uses: Ptr<u32>,
        /// In the formats that the helpers need.
        input: Activations,
        input_values: u32,
        /// The stage's work list, as in `ExpertBuffers`: with this many loads, and tokens in an item.
        items: Ptr<Item>,
        bounds: Ptr<u32>,
        interleaved: Ptr<u32>,
        pairs: Ptr<u32>,
        loads: u32,
        item_tokens: u32,
        /// As in `PinnedStaging`, for this bank. These three are null in a small window.
        staged: Ptr<Staged>,
        reported_uses: Ptr<u32>,
        routed: Ptr<u32>,
        /// On the card, and in pinned memory.
        prefetches: Ptr<Prefetches>,
        prefetch_requests: Ptr<u64>,
        /// Null without a forecast.
        forecast_logits: Ptr<f32>,
        forecast_bias: Ptr<f32>,
        forecast_bank: u32,
        /// Null if this exchange is not to move it.
        progress: Ptr<u64>,
        /// The stream waits on every done word, so those without an order must be set.
        stream_waits: u32,
        watches_abort: u32,
    }
}

/// A write across the link delays the next kernel, so a small window shows its progress once in this many exchanges.
const PROGRESS_EXCHANGES: usize = 16;

fn unit(experts: usize, used: usize, scoring: Scoring) -> Unit {
    static SOURCE: Source = Source {
        name: "experts",
        declarations,
        text: device_files!("route.cu", "places.cuh", "warm_hits.cuh", "dispatch.cu"),
    };
    let groups = if let Scoring::Sigmoid { groups, .. } = scoring { groups } else { None };
    let groups = groups.unwrap_or(ExpertGroups { count: 1, used: 1 });
    let constants = vec![
        ("EXPERTS", experts),
        ("EXPERTS_USED", used),
        ("SIGMOID", (scoring != Scoring::Softmax).into()),
        ("GROUPS", groups.count),
        ("GROUPS_USED", groups.used),
    ];
    Unit::new(&SOURCE, &["pick_experts", "report_routing", "dispatch"], constants)
}

impl Lowering<'_> {
    fn route_args(&self, Route { logits, rule, out, .. }: Route) -> RouteArgs {
        let RoutingRule { scoring, renormalizes, scale, expert_scales } = rule;
        RouteArgs {
            logits: self.floats(logits),
            picks: self.value(out),
            tokens: self.shape.tokens as u32,
            bias: self.vector(scoring.bias()),
            expert_scales: self.vector(expert_scales),
            scale,
            renormalizes: renormalizes.into(),
        }
    }

    pub fn route(&mut self, step: Route) {
        let (unit, args) = (unit(step.experts, step.used, step.rule.scoring), self.route_args(step));
        self.launch([unit.launch("pick_experts", [self.shape.tokens.div_ceil(8), 1, 1], 256, args)]);
    }

    pub fn experts(&mut self, mut route: Option<Route>, step: Experts, shared: Option<FeedForward>) {
        // A forecast is scored as the layer's own router is.
        let scoring =
            route.map(|route| route.rule.scoring).or(step.forecast.map(|forecast| forecast.scoring));
        let unit = unit(step.bank.experts, step.used, scoring.unwrap_or(Scoring::Softmax));
        if let Some(route) = route.take_if(|_| !self.shape.is_small() || self.shape.stages_experts) {
            self.route(route);
        }
        let (Experts { bank, used, .. }, tokens) = (step, self.shape.tokens);
        let form = Form::of_experts(&bank.layout, tokens, used, bank.experts);
        let buffers = ExpertBuffers::new(&mut self.workspace, &[bank], tokens, used);
        let args = self.dispatch_args(route, step, form, &buffers);
        let threads = bank.experts.max(tokens * used).next_multiple_of(32);
        let threads = threads.clamp(FEWEST_DISPATCH_THREADS, MOST_DISPATCH_THREADS);
        let launch = |kernel, blocks| unit.launch(kernel, [blocks, 1, 1], threads, args);
        if self.shape.stages_experts {
            self.commands.push(Command::ShareMisses { bank, report: launch("report_routing", 1) });
        }
        self.launch([launch("dispatch", if route.is_some() { self.multiprocessors } else { 1 })]);

        let work = ExpertWork {
            form,
            layout: bank.layout,
            input: self.activations(step.input),
            rows: self.floats(step.out),
            prefetches: self.at.card.prefetches,
            multiprocessors: self.multiprocessors,
        };
        let most_items = (tokens * used).min(bank.experts + tokens * used / form.tokens());
        let [gate_up, down] = buffers.launches(work, 0, most_items);
        let first_of_hits = self.commands.len();
        self.launch([gate_up]);
        if let Some(shared) = shared {
            self.feed_forward(shared, true);
        }
        self.launch([down]);
        if self.shape.stages_experts {
            let loads = Box::new(move |load, tokens: &[u32]| {
                match tokens.iter().map(|&tokens| (tokens as usize).div_ceil(form.tokens())).sum() {
                    0 => Vec::new(),
                    items => buffers.launches(work, load, items).into(),
                }
            });
            let hits = self.commands.split_off(first_of_hits);
            self.commands.push(Command::StagedExperts { hits, loads });
        }
    }

    /// With `route`, the kernel picks the experts too.
    fn dispatch_args(
        &self,
        route: Option<Route>,
        step: Experts,
        form: Form,
        buffers: &ExpertBuffers,
    ) -> DispatchArgs {
        let (Experts { input, picks, bank, forecast, .. }, tokens) = (step, self.shape.tokens);
        let shows_progress = !self.shape.is_small() || self.exchanges.is_multiple_of(PROGRESS_EXCHANGES);
        let (pinned, is_large) = (self.at.pinned, self.shape.stages_experts);
        let picked = RouteArgs { picks: self.value(picks), tokens: tokens as u32, ..RouteArgs::default() };
        DispatchArgs {
            route: route.map_or(picked, |route| self.route_args(route)),
            window: self.lists.window,
            counters: self.at.card.counters,
            table: self.at.card.table,
            bank: bank.index as u32,
            exchange: self.exchanges as u32,
            blob_bytes: bank.layout.bytes as u64,
            landed: self.at.landed.map(|words| words.skip(bank.index)),
            uses: self.at.card.uses.skip(bank.expert_numbers().start),
            input: self.activations(input).only(bank.layout.input_formats()),
            input_values: (tokens * self.width(input)) as u32,
            items: buffers.items,
            bounds: buffers.bounds,
            interleaved: buffers.interleaved,
            pairs: buffers.pairs,
            loads: if is_large { MOST_LOADS as u32 } else { 0 },
            item_tokens: form.tokens() as u32,
            staged: pinned.staged.only_if(is_large),
            reported_uses: pinned.uses.skip(bank.expert_numbers().start).only_if(is_large),
            routed: pinned.routed.only_if(is_large),
            prefetches: self.at.card.prefetches,
            prefetch_requests: pinned.prefetches,
            forecast_logits: self.floats(forecast.map(|forecast| forecast.logits)),
            forecast_bias: self.vector(forecast.and_then(|forecast| forecast.scoring.bias())),
            forecast_bank: forecast.map_or(0, |forecast| forecast.bank as u32),
            progress: self.at.progress.only_if(shows_progress),
            stream_waits: self.shape.stream_waits as u32,
            watches_abort: self.at.watches_abort.into(),
        }
    }
}
