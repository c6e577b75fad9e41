//! Speculative decoding: drafting the next tokens, and choosing how many of the drafts to verify.

mod cost;
mod drafter;
mod lookup;
mod mtp;
mod rate;
#[cfg(test)]
mod tests;
mod token_cost;

pub(crate) use cost::{Cost, WindowTokens};
pub(crate) use drafter::{Draft, Drafter, ProposalRates, likelier};
pub(crate) use lookup::Lookup;
pub(crate) use mtp::Mtp;
