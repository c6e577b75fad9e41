//! Runs `terrace-scalar`'s table of cases on each SIMD level and on a card, and checks what the devices do around the
//! steps: their orders, forecasts and argmax.

mod cases;
mod exchanges;
mod harness;
mod helper;
mod logits;
mod targets;
mod tower;
