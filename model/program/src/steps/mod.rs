//! The steps that programs are written in.
//!
//! A step's definition gives its formula and lists its operands. That list is all that the [passes](crate::passes)
//! know of it. `terrace-scalar` has each step's reference and its test cases.

mod attention;
mod experts;
mod linear;
mod recurrent;
mod residual;
mod window;

pub use attention::{Attention, AttentionShape, BlockMask, Indexer, IndexerShape, Rope, Values};
pub use experts::{Combine, ExpertGroups, Experts, Forecast, Route, RoutingRule, Scoring, SharedExpert};
pub use linear::{FeedForward, Norm, Project, Quantize, RmsNorm};
pub use recurrent::{Convolution, DeltaNetShape, GatedDeltaNet, NgramMix};
pub use residual::{AddResidual, HyperDown, HyperMix, Injection, MtpInput};
pub use window::{Gather, HandOver, Input, InputSource, Logits};

/// Defines an enum of steps.
macro_rules! steps {
    ($all:ident: $($name:ident),*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum $all {
            $($name($name),)*
        }

        impl $all {
            pub fn operands(&self) -> Vec<crate::Operand> {
                match self {
                    $(Self::$name(step) => step.operands(),)*
                }
            }
        }

        impl crate::HasOperands for $all {
            fn operands(&self) -> Vec<crate::Operand> {
                self.operands()
            }
        }

        $(impl From<$name> for $all {
            fn from(step: $name) -> Self {
                Self::$name(step)
            }
        })*
    };
}

pub(crate) use steps;

steps!(
    Step: Input,
    Norm,
    Project,
    Quantize,
    FeedForward,
    AddResidual,
    HyperDown,
    HyperMix,
    MtpInput,
    Attention,
    Indexer,
    GatedDeltaNet,
    NgramMix,
    Route,
    Experts,
    Combine,
    Gather,
    Logits,
    HandOver
);
