mod board;
mod orderings;
