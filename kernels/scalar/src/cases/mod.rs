//! The one table of cases. Each is a small program with made-up weights, and two sequences to run it on. The tests of
//! `terrace-gpu-worker` run them on every SIMD level and on a card, in windows of several sizes.

mod attention;
mod experts;
mod maker;
mod products;
mod recurrent;
mod residual;
mod tower;

use terrace_format::KvType;
use terrace_program::{PassKind, StageProgram, Step};

pub use self::attention::cases as attention;
pub use self::experts::{cases as experts, router_ties, two_banks};
pub use self::products::{cases as products, expert_layouts, matrix_shapes};
pub use self::recurrent::cases as recurrent;
pub use self::residual::cases as residual;
pub use self::tower::{TowerCase, cases as towers};
use crate::{Prompt, Reference, Weights};

#[derive(Clone)]
pub struct Case {
    pub name: String,
    /// Its last step is a `Logits` or a `HandOver`, whose rows are the result.
    pub program: StageProgram,
    pub weights: Weights,
    pub kv: KvType,
    /// Of equal length.
    pub prompts: [Prompt; 2],
    /// For [`assert_close`](crate::assert_close). Zero asks for the reference's bits.
    pub tolerance: f32,
}

impl Case {
    pub fn tokens(&self) -> usize {
        self.prompts[0].rotary.len()
    }

    pub fn steps(&self) -> &[Step] {
        self.program.steps(PassKind::Main).expect("every stage has a main pass")
    }

    /// The reference's result for each token of the first prompt. The second only shares its windows.
    pub fn expected(&self) -> Vec<Vec<f32>> {
        Reference::new(&self.weights, &self.prompts[0], self.kv).run(self.steps())
    }
}

pub fn all() -> Vec<Case> {
    [products, residual, attention, recurrent, experts].into_iter().flat_map(|cases| cases()).collect()
}
