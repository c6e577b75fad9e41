//! Finds a step's operands in a stage's memory.

use std::cell::RefCell;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use terrace_format::{Block, GROUP_VALUES, KvType};
use terrace_program::passes::ScratchPlan;
use terrace_program::steps::RmsNorm;
use terrace_program::{
    Batch, CacheId, Contents, Matrix, Tables, Value, ValueId, Vector, WeightId, WindowLimits,
};

use crate::rows::{Norm, Output};
use crate::shared::Shared;
use crate::{Input, Weights};

/// An expert that the router chose for a token.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
pub struct Pick {
    pub expert: u32,
    pub weight: f32,
    /// Which list of rows has its result, and where in it; see `Kernels::combine`.
    pub owner: u32,
    pub row: u32,
}

/// The bytes that a value takes in the scratch area. Activations always have floats, followed by quantized blocks if
/// those are needed. A block mask has a bit for each position.
pub fn value_bytes(value: &Value, limits: &WindowLimits) -> usize {
    let row_bytes = match value.contents {
        Contents::Activations { width, formats } => {
            width * size_of::<f32>() + usize::from(formats.blocks) * width / GROUP_VALUES * size_of::<Block>()
        }
        Contents::Picks { used } => used * size_of::<Pick>(),
        Contents::BlockMask { .. } => limits.pages() * size_of::<u128>(),
    };
    limits.rows(value.rows) * row_bytes
}

/// Where a stage's weights and caches lie. Other threads upload and park them, so these are not references.
pub struct StageMemory {
    pub kv: KvType,
    /// Each weight's bytes, indexed by `WeightId`.
    pub weights: Vec<*const [u8]>,
    /// The page tables: by `CacheId`, and then by the number of the page or state.
    pub caches: Vec<Vec<*mut [u8]>>,
}

// SAFETY: it holds only addresses, which are used under the promise made to `Operands::new`.
unsafe impl Send for StageMemory {}

/// The operands of one step, or of a few that are fused.
pub struct Operands<'a> {
    pub batch: &'a Batch<'a>,
    tables: &'a Tables,
    memory: &'a StageMemory,
    plan: &'a ScratchPlan,
    scratch: Shared<'a, u8>,
    /// The ranges of the scratch area that are handed out, and whether for writing.
    lent: RefCell<Vec<(Range<usize>, bool)>>,
}

impl<'a> Operands<'a> {
    /// # Safety
    /// While the result lives, `memory`'s addresses are valid and apart from each other. Nobody writes the weights, or
    /// the pages and states that the batch names. Nobody else reads those that the batch writes: the pages of its own
    /// tokens, and the states to keep.
    pub unsafe fn new(
        tables: &'a Tables,
        memory: &'a StageMemory,
        batch: &'a Batch<'a>,
        plan: &'a ScratchPlan,
        scratch: &'a mut [u8],
    ) -> Self {
        Self { batch, tables, memory, plan, scratch: Shared::new(scratch), lent: RefCell::default() }
    }

    pub fn rows(&self, value: ValueId) -> usize {
        self.batch.rows(self.tables[value].rows)
    }

    pub fn width(&self, value: ValueId) -> usize {
        self.tables[value].width()
    }

    /// Records a borrow of `count` items from a byte offset in a value, and returns their range in the scratch area.
    /// Panics if it overlaps another borrow and either one writes.
    fn lend<T>(&self, value: ValueId, offset: usize, count: usize, writes: bool) -> Range<usize> {
        let room = self.plan.range(value).unwrap_or_else(|| panic!("{value:?} has no memory"));
        let range = room.start + offset..room.start + offset + count * size_of::<T>();
        let clashes = |(other, is_written): &(Range<usize>, bool)| {
            (writes || *is_written) && other.start < range.end && range.start < other.end
        };
        let mut lent = self.lent.borrow_mut();
        assert!(range.end <= room.end && !lent.iter().any(clashes), "{value:?} overlaps another operand");
        lent.push((range.clone(), writes));
        range
    }

    fn read<T: Pod>(&self, value: ValueId, offset: usize, count: usize) -> &[T] {
        let range = self.lend::<T>(value, offset, count, false);
        // SAFETY: `lend` saw that no part of the range is lent for writing, and will refuse that from now on.
        bytemuck::cast_slice(unsafe { self.scratch.part(range.start, range.len()) })
    }

    #[allow(clippy::mut_from_ref)]
    fn write<T: Pod>(&self, value: ValueId, offset: usize, count: usize) -> &mut [T] {
        let range = self.lend::<T>(value, offset, count, true);
        // SAFETY: `lend` saw that no part of the range is lent, and will refuse that from now on.
        bytemuck::cast_slice_mut(unsafe { self.scratch.part_mut(range.start, range.len()) })
    }

    fn count(&self, value: ValueId) -> usize {
        self.rows(value) * self.width(value)
    }

    /// Where a value's blocks start, and how many it has.
    fn blocks(&self, value: ValueId) -> (usize, usize) {
        let count = if self.tables[value].formats().blocks { self.count(value) } else { 0 };
        (count * size_of::<f32>(), count / GROUP_VALUES)
    }

    pub fn floats(&self, value: ValueId) -> &[f32] {
        self.read(value, 0, self.count(value))
    }

    #[allow(clippy::mut_from_ref)]
    pub fn floats_mut(&self, value: ValueId) -> &mut [f32] {
        self.write(value, 0, self.count(value))
    }

    /// A value as the input of a matrix product.
    pub fn input(&self, value: ValueId) -> Input<'_> {
        let (offset, count) = self.blocks(value);
        Input { floats: self.floats(value), blocks: self.read(value, offset, count) }
    }

    pub(crate) fn output(&self, value: ValueId) -> Output<'_> {
        let (offset, count) = self.blocks(value);
        Output { floats: self.floats_mut(value), blocks: self.write(value, offset, count) }
    }

    pub(crate) fn picks(&self, value: ValueId, used: usize) -> &[Pick] {
        self.read(value, 0, self.rows(value) * used)
    }

    #[allow(clippy::mut_from_ref)]
    pub fn picks_mut(&self, value: ValueId, used: usize) -> &mut [Pick] {
        self.write(value, 0, self.rows(value) * used)
    }

    /// The pages of the batch's longest sequence, which is the length of a block mask's rows.
    pub(crate) fn mask_pages(&self) -> usize {
        self.batch.sequences.iter().map(|sequence| sequence.pages.len()).fold(0, usize::max)
    }

    /// A block mask. For each token and page, a set bit marks a position up to the token's own that it must not see.
    pub(crate) fn mask(&self, value: ValueId) -> &[u128] {
        self.read(value, 0, self.rows(value) * self.mask_pages())
    }

    #[allow(clippy::mut_from_ref)]
    pub(crate) fn mask_mut(&self, value: ValueId) -> &mut [u128] {
        self.write(value, 0, self.rows(value) * self.mask_pages())
    }

    pub(crate) fn weight(&self, id: WeightId) -> &'a [u8] {
        // SAFETY: by the promise made to `new`.
        unsafe { &*self.memory.weights[id.0] }
    }

    pub(crate) fn vector(&self, vector: Vector) -> &'a [f32] {
        bytemuck::cast_slice(self.weight(vector.id))
    }

    pub(crate) fn matrix(&self, matrix: Matrix) -> Weights<'a> {
        Weights { shape: matrix.shape, tiled: self.weight(matrix.id) }
    }

    pub(crate) fn norm(&self, norm: RmsNorm) -> Norm<'a> {
        Norm { weights: self.vector(norm.weights), epsilon: norm.epsilon }
    }

    pub(crate) fn kv(&self) -> KvType {
        self.memory.kv
    }

    pub(crate) fn cache(&self, cache: CacheId) -> PageTable<'a> {
        PageTable(&self.memory.caches[cache.0])
    }
}

/// One cache's pages or states. It lends them one by one, since the parking thread may be copying the others.
#[derive(Clone, Copy)]
pub(crate) struct PageTable<'a>(&'a [*mut [u8]]);

// SAFETY: every access goes through an unsafe method whose caller keeps the threads apart.
unsafe impl Sync for PageTable<'_> {}

impl<'a> PageTable<'a> {
    /// A pointer to a range, counted in `T`s, of one page or state. Panics if the range is out of bounds.
    #[inline(always)]
    fn locate<T>(self, element: u32, range: Range<usize>) -> *mut [T] {
        let bytes = self.0[element as usize];
        let start = bytes.cast::<T>();
        assert!(
            range.end <= bytes.len() / size_of::<T>() && start.is_aligned(),
            "a kernel reaches past its page"
        );
        std::ptr::slice_from_raw_parts_mut(start.wrapping_add(range.start), range.len())
    }

    /// # Safety
    /// The batch names this element, and no task writes the range while the slice lives.
    #[inline(always)]
    pub unsafe fn part<T: Pod>(self, element: u32, at: usize, count: usize) -> &'a [T] {
        // SAFETY: `locate` checks the range. The caller excludes our writers, and `Operands::new` all others.
        unsafe { &*self.locate(element, at..at + count) }
    }

    /// # Safety
    /// The batch writes this element, and no other task uses the range while the slice lives.
    #[inline(always)]
    pub unsafe fn part_mut<T: Pod>(self, element: u32, at: usize, count: usize) -> &'a mut [T] {
        // SAFETY: `locate` checks the range. The caller excludes our tasks, and `Operands::new` everyone else.
        unsafe { &mut *self.locate(element, at..at + count) }
    }
}
