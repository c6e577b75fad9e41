//! The residual, the norms, and hyper-connections.

use terrace_ids::Helper;
use terrace_program::steps::{Combine, HyperDown, HyperMix, MtpInput};

use crate::args::{Activations, Counters, NORM_THREADS, NormWeights, Output, Pick, WindowDescriptor};
use crate::fuse::ResidualUpdate;
use crate::lowering::Lowering;
use crate::shared::shared;
use crate::unit::{Source, device_files};
use crate::{Command, Ptr, Unit};

shared! {
    struct CombineArgs {
        counters: Ptr<Counters>,
        picks: Ptr<Pick>,
        /// The rows that the stage computed itself.
        rows: Ptr<f32>,
        shared_rows: Ptr<f32>,
        /// Null if the shared expert has no gate.
        shared_gates: Ptr<f32>,
        /// Counted within the pass.
        exchange: u32,
        /// The stream has waited for the helpers, between the times in `Counters::marks_ns`.
        stream_waits: u32,
        has_waited: u32,
    }

    /// The pointers of the steps that are not fused in are null.
    struct ResidualArgs {
        window: Ptr<WindowDescriptor>,
        residual: Ptr<f32>,
        combine: CombineArgs,
        /// What is added to the residual, unless that is the experts' sum. Without a residual, that sum goes here.
        result: Ptr<f32>,
        injections: Ptr<f32>,
        scale: f32,
        gain: f32,
        /// Only these tokens are taken, and their rows go to `gathered` unless that value is fused away.
        outputs: Ptr<Output>,
        gathered: Ptr<f32>,
        norm: NormWeights,
        normed: Activations,
        /// The rows go to `WindowDescriptor::hand_over`.
        hands_over: u32,
    }

    struct HyperDownArgs {
        input: Ptr<f32>,
        injection_logits: Ptr<f32>,
        injections: Ptr<f32>,
        output: Activations,
        rank: u32,
    }

    struct HyperMixArgs {
        input: Ptr<f32>,
        gates: Ptr<f32>,
        output: Activations,
        hidden: u32,
    }

    struct MtpArgs {
        embeddings: Ptr<f32>,
        hidden: Ptr<f32>,
        embedding_norm: NormWeights,
        hidden_norm: NormWeights,
        output: Activations,
    }
}

/// The most blocks of `update_residual` that wait for the helpers themselves.
const WAITING_BLOCKS: usize = 4;

fn hyper_unit(branches: usize) -> Unit {
    static SOURCE: Source = Source { name: "hyper", declarations, text: device_files!("hyper.cu") };
    Unit::new(&SOURCE, &["hyper_down", "hyper_mix"], vec![("BRANCHES", branches)])
}

impl Lowering<'_> {
    pub fn update_residual(
        &mut self,
        ResidualUpdate { combine, add, gather, norm, hand_over }: ResidualUpdate,
    ) {
        static SOURCE: Source =
            Source { name: "residual", declarations, text: device_files!("hidden.cuh", "residual.cu") };
        let first_input = gather
            .map(|step| step.input)
            .or(norm.map(|step| step.input))
            .or(hand_over.map(|step| step.input));
        let residual = add.map(|add| add.residual).or(first_input);
        let result = add.map(|add| add.result).or(combine.map(|combine| combine.out));
        let whole = residual.or(result).expect("an update has a step");
        let hidden = result
            .map(|result| self.width(result))
            .or(norm.map(|step| step.norm.size))
            .unwrap_or(self.width(whole));
        let constants = vec![
            ("HIDDEN", hidden),
            ("BRANCHES", self.width(whole) / hidden),
            ("EXPERTS_USED", combine.map_or(0, |combine| combine.used)),
            ("SHARED_EXPERT", combine.is_some_and(|combine| combine.shared.is_some()).into()),
        ];
        let mut args = ResidualArgs {
            window: self.lists.window,
            residual: self.floats(residual),
            combine: combine.map(|combine| self.end_exchange(combine)).unwrap_or_default(),
            result: self.floats(result),
            injections: self.floats(add.and_then(|add| add.injection)),
            scale: add.map_or(0.0, |add| add.scale),
            gain: add.map_or(1.0, |add| add.gain),
            outputs: self.lists.outputs.only_if(gather.is_some()),
            gathered: self.floats(gather.map(|step| step.out)),
            norm: self.norm(norm.map(|step| step.norm)),
            normed: norm.map(|step| self.activations(step.out)).unwrap_or_default(),
            hands_over: hand_over.is_some().into(),
        };
        // Even with no rows, a block must wait for the helpers.
        let rows = self.rows(gather.map_or(whole, |step| step.out)).max(combine.is_some().into());
        let unit = Unit::new(&SOURCE, &["await_exchange", "update_residual"], constants);
        if combine.is_some() && rows > WAITING_BLOCKS {
            self.launch([unit.launch("await_exchange", [1; 3], 1, args)]);
            args.combine.has_waited = 1;
        }
        self.launch([unit.launch("update_residual", [rows, 1, 1], NORM_THREADS, args)]);
    }

    /// Has the stream wait for the helpers, unless the kernel is to.
    fn end_exchange(&mut self, Combine { picks, rows, shared, .. }: Combine) -> CombineArgs {
        let (exchange, helpers) = (self.exchanges, &Helper::ALL[..self.shape.stream_waits]);
        self.exchanges += 1;
        if !helpers.is_empty() {
            self.mark_time(0);
        }
        for &helper in helpers {
            self.commands.push(Command::AwaitHelper { helper, exchange });
            self.mark_time(1 + helper as usize);
        }
        CombineArgs {
            counters: self.at.card.counters,
            picks: self.value(picks),
            rows: self.floats(rows),
            shared_rows: self.floats(shared.map(|shared| shared.row)),
            shared_gates: self.floats(shared.and_then(|shared| shared.gate)),
            exchange: exchange as u32,
            stream_waits: helpers.len() as u32,
            has_waited: 0,
        }
    }

    pub fn hyper_down(&mut self, HyperDown { input, branches, injection, out }: HyperDown) {
        let args = HyperDownArgs {
            input: self.floats(input),
            injection_logits: self.floats(injection.map(|injection| injection.logits)),
            injections: self.floats(injection.map(|injection| injection.out)),
            output: self.activations(out),
            rank: self.width(out) as u32,
        };
        self.launch([hyper_unit(branches).launch("hyper_down", [self.rows(out), 1, 1], 128, args)]);
    }

    pub fn hyper_mix(&mut self, HyperMix { input, gates, branches, out }: HyperMix) {
        let (input, gates, hidden) = (self.floats(input), self.floats(gates), self.width(out));
        let args = HyperMixArgs { input, gates, output: self.activations(out), hidden: hidden as u32 };
        self.launch([hyper_unit(branches).by_fours("hyper_mix", hidden, self.rows(out), args)]);
    }

    pub fn mtp_input(&mut self, step: MtpInput) {
        static SOURCE: Source =
            Source { name: "mtp", declarations, text: device_files!("hidden.cuh", "mtp.cu") };
        let size = step.hidden_norm.size;
        let unit = Unit::new(
            &SOURCE,
            &["mtp_input"],
            vec![("HIDDEN", size), ("BRANCHES", self.width(step.hidden) / size)],
        );
        let args = MtpArgs {
            embeddings: self.floats(step.embedding),
            hidden: self.floats(step.hidden),
            embedding_norm: self.norm(step.embedding_norm),
            hidden_norm: self.norm(step.hidden_norm),
            output: self.activations(step.out),
        };
        self.launch([unit.launch("mtp_input", [self.rows(step.out), 1, 1], NORM_THREADS, args)]);
    }
}
