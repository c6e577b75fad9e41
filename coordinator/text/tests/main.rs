mod grammar;
mod models;
mod stream;
mod templates;
mod tokenizer;
