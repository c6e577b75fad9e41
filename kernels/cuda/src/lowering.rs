//! What a step has at hand when it is turned into launches.

use terrace_format::{Formats, KvType, Pairing};
use terrace_ids::Helper;
use terrace_program::passes::ScratchPlan;
use terrace_program::steps::{RmsNorm, Rope};
use terrace_program::{
    Bank, CacheId, Contents, PassKind, Tables, Value, ValueId, Vector, WeightId, WindowLimits,
};

use crate::args::{Activations, NormWeights, Pick, RopeArgs};
use crate::lists::{Lists, WindowShape};
use crate::{Addresses, Arena, Launch, Ptr};

/// What a pass puts on its CUDA stream.
pub enum Command {
    Launch(Launch),
    /// The next kernel starts only once the last has ended, so it may read that one's results before it awaits.
    Barrier,
    /// The stream waits for a helper's done word. `exchange` counts within the pass.
    AwaitHelper {
        helper: Helper,
        exchange: usize,
    },
    /// Unless cards have all the bank's experts, this kernel reports its routing, and the host shares out the misses.
    ShareMisses {
        bank: Bank,
        report: Launch,
    },
    /// Each of that bank's loads is computed as it arrives in a staging buffer, by the launches for its number and its
    /// experts' tokens. The hits are computed where the card would wait for the link.
    StagedExperts {
        hits: Vec<Command>,
        loads: Box<LoadLaunches>,
    },
}

pub type LoadLaunches = dyn Fn(usize, &[u32]) -> Vec<Launch>;

/// A value's room in the scratch area.
pub(crate) fn value_bytes(value: &Value, limits: &WindowLimits) -> usize {
    let rows = limits.rows(value.rows);
    match value.contents {
        Contents::Activations { width, formats } => {
            Arena::measure(|arena| arena.activations(rows * width, written(formats)))
        }
        Contents::Picks { used } => rows * used * size_of::<Pick>(),
        // A token has a list only if its context has more blocks.
        Contents::BlockMask { blocks } => rows * blocks.min(limits.context_tokens) * size_of::<u32>(),
    }
}

/// A value that nothing reads is still written.
fn written(formats: Formats) -> Formats {
    if formats == Formats::default() { Formats::FLOATS } else { formats }
}

/// Each kind of step has a method here, in its file of `steps/`, that adds its launches to `commands`. The same methods
/// tell, in a dry run, which units to compile and how much workspace each op needs.
pub(crate) struct Lowering<'a> {
    pub tables: &'a Tables,
    pub limits: &'a WindowLimits,
    pub kv: KvType,
    pub multiprocessors: usize,
    pub kind: PassKind,
    pub shape: &'a WindowShape,
    pub at: &'a Addresses,
    /// On the card.
    pub lists: Lists,
    pub plan: &'a ScratchPlan,
    /// The current op's temporary memory.
    pub workspace: Arena,
    /// The exchanges with the helpers that the pass has completed.
    pub exchanges: usize,
    pub commands: Vec<Command>,
}

impl Lowering<'_> {
    pub fn launch(&mut self, launches: impl IntoIterator<Item = Launch>) {
        // A step on the outputs has nothing to do in a window that has none.
        self.commands
            .extend(launches.into_iter().filter(|launch| !launch.grid.contains(&0)).map(Command::Launch));
    }

    pub fn rows(&self, value: ValueId) -> usize {
        self.shape.rows(self.tables[value].rows)
    }

    pub fn width(&self, value: ValueId) -> usize {
        self.tables[value].width()
    }

    /// Null if the value is fused away.
    pub fn value<T>(&self, value: ValueId) -> Ptr<T> {
        self.plan.range(value).map_or(Ptr::NULL, |range| self.at.card.scratch.skip(range.start).cast())
    }

    /// A value's floats, which come before any blocks. Null for none.
    pub fn floats(&self, value: impl Into<Option<ValueId>>) -> Ptr<f32> {
        value.into().map_or(Ptr::NULL, |value| self.value(value))
    }

    pub fn activations(&self, id: ValueId) -> Activations {
        let value = &self.tables[id];
        Arena::at(self.value::<u8>(id).0)
            .activations(self.limits.rows(value.rows) * value.width(), written(value.formats()))
    }

    pub fn weight(&self, id: WeightId) -> u64 {
        self.at.weights[id.0]
    }

    /// Null for none.
    pub fn vector(&self, vector: impl Into<Option<Vector>>) -> Ptr<f32> {
        vector.into().map_or(Ptr::NULL, |vector| Ptr::at(self.weight(vector.id)))
    }

    pub fn norm(&self, norm: impl Into<Option<RmsNorm>>) -> NormWeights {
        norm.into()
            .map(|norm| NormWeights { weights: self.vector(norm.weights), epsilon: norm.epsilon })
            .unwrap_or_default()
    }

    pub fn rope(&self, Rope { table, pairing, gain }: Rope) -> RopeArgs {
        RopeArgs {
            table: self.vector(table),
            size: table.len as u32,
            pairs_adjacent: (pairing == Pairing::Adjacent).into(),
            gain,
        }
    }

    pub fn page_table(&self, cache: CacheId) -> Ptr<u64> {
        self.at.page_tables[cache.0]
    }
}
