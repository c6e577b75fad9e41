//! Compiles the grammar of an answer, and finds the tool that is to blame if that fails.

use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use crate::conversation::Tool;
use crate::error::Error;
use crate::grammar::{JsonRules, Layout, Rules, either};
use crate::protocol::{AnswerParts, AnswerText, CallRule};
use crate::structure::Structure;
use crate::tokenizer::Tokenizer;

/// Compiling recurses as deep as a schema's references lead. Pages that are not touched cost nothing.
const STACK_BYTES: usize = 256 << 20;
/// llguidance bounds the work on one grammar. This bounds the search for the tools that are to blame.
const PATIENCE: Duration = Duration::from_secs(20);

static NO_ARGUMENTS: LazyLock<Value> = LazyLock::new(|| json!({"properties": {}}));
static ANY_ARGUMENTS: Value = Value::Bool(true);

/// The vocabulary, indexed for llguidance.
pub struct Compiler {
    factory: ParserFactory,
    tokenizer: Arc<Tokenizer>,
}

struct Job<'a> {
    compiler: &'a Compiler,
    structure: &'a Structure,
    cancel: &'a CancellationToken,
    deadline: Instant,
}

/// A tool, and the schema that its calls are held to.
#[derive(Clone, Copy)]
struct HeldTool<'a> {
    tool: &'a Tool,
    schema: &'a Value,
}

impl Compiler {
    pub fn new(tokenizer: Arc<Tokenizer>) -> Result<Self, Error> {
        let ends = tokenizer.end_tokens();
        let end = *ends.first().ok_or_else(|| refused("the model has no token that ends an answer"))?;
        // No text matches a token that starts with the marker.
        let word = |id| match tokenizer.is_special_in_answers(id) || ends.contains(&id) {
            true => [&[TokTrie::SPECIAL_TOKEN_MARKER], tokenizer.bytes(id)].concat(),
            false => tokenizer.bytes(id).into(),
        };
        let vocab = tokenizer.vocab() as u32;
        let trie = TokTrie::from(&TokRxInfo::new(vocab, end), &(0..vocab).map(word).collect::<Vec<_>>());
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(ends)));
        let mut factory = ParserFactory::new_simple(&environment).map_err(refused)?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self { factory, tokenizer })
    }

    pub fn compile(&self, structure: &Structure, cancel: &CancellationToken) -> Result<Matcher, Error> {
        let job = Job { compiler: self, structure, cancel, deadline: Instant::now() + PATIENCE };
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().name("grammar".into()).stack_size(STACK_BYTES);
            let thread = thread.spawn_scoped(scope, || job.run());
            let thread =
                thread.map_err(|error| Error::Internal(format!("cannot start a thread: {error}")))?;
            thread.join().unwrap_or_else(|_| Err(refused("the compiler failed")))
        })
    }
}

impl Job<'_> {
    /// A tool whose schema fails takes any arguments instead, unless it is strict or the one that must be called.
    fn run(&self) -> Result<Matcher, Error> {
        let tools = self.structure.tools.as_deref();
        let is_call_required = tools.is_some_and(|tools| tools.rule == CallRule::Required);
        let schema = self.structure.schema.as_ref().filter(|_| !is_call_required);
        let offered = tools.iter().flat_map(|tools| &tools.offered);
        let mut held: Vec<_> = offered
            .map(|tool| HeldTool { tool, schema: tool.parameters.as_ref().unwrap_or(&NO_ARGUMENTS) })
            .collect();
        match self.matcher(schema, &held) {
            Err(Error::Schema(_)) if !held.is_empty() => {}
            outcome => return outcome,
        }
        if schema.is_some() {
            self.matcher(schema, &[])?;
        }
        let is_sole_choice = is_call_required && held.len() == 1;
        for one in &mut held {
            match self.matcher(None, &[*one]) {
                Err(Error::Schema(cause)) if one.tool.strict || is_sole_choice => {
                    return Err(Error::ToolSchema { tool: one.tool.name.clone(), cause });
                }
                Err(Error::Schema(_)) => one.schema = &ANY_ARGUMENTS,
                outcome => drop(outcome?),
            }
        }
        self.matcher(schema, &held).or_else(|_too_large_together| {
            held.iter_mut().filter(|one| !one.tool.strict).for_each(|one| one.schema = &ANY_ARGUMENTS);
            self.matcher(schema, &held)
        })
    }

    fn matcher(&self, schema: Option<&Value>, held: &[HeldTool]) -> Result<Matcher, Error> {
        let grammar = TopLevelGrammar::from_lark(self.grammar(schema, held)?);
        let mut matcher = Matcher::new(Ok(self.compiler.factory.create_parser(grammar).map_err(refused)?));
        Error::if_cancelled(self.cancel)?;
        matcher.compute_mask_or_eos().map_err(|error| refused(format!("no answer can begin ({error})")))?;
        Ok(matcher)
    }

    fn grammar(&self, schema: Option<&Value>, held: &[HeldTool]) -> Result<String, Error> {
        let Structure { protocol, thinking, tools, .. } = self.structure;
        let mut rules = Rules::new(&self.compiler.tokenizer);
        let text = match schema {
            Some(schema) => AnswerText::Json(
                JsonRules::new(&mut rules, schema, Layout::Answer, true).root().map_err(refused)?,
            ),
            None if tools.as_ref().is_some_and(|tools| tools.rule == CallRule::Required) => {
                AnswerText::Forbidden
            }
            None => AnswerText::Free,
        };
        let mut calls = Vec::new();
        for HeldTool { tool, schema } in held {
            self.check_progress(&rules)?;
            let mut arguments = JsonRules::new(&mut rules, schema, Layout::Call, tool.strict);
            calls.push(protocol.call_grammar(&tool.name, &mut arguments).map_err(refused)?);
        }
        self.check_progress(&rules)?;
        let call = either(calls).map(|calls| rules.rule(&calls));
        let single_call = tools.as_ref().is_some_and(|tools| tools.single_call);
        let start = protocol
            .answer_grammar(&mut rules, &AnswerParts { thinking: *thinking, text, call, single_call });
        Ok(rules.finish(&start))
    }

    fn check_progress(&self, rules: &Rules) -> Result<(), Error> {
        Error::if_cancelled(self.cancel)?;
        if Instant::now() > self.deadline {
            return Err(Error::Invalid(format!("the tools' schemas take more than {PATIENCE:?} to compile")));
        }
        rules.check_size().map_err(refused)
    }
}

fn refused(cause: impl ToString) -> Error {
    Error::Schema(summary(cause))
}

/// llguidance starts an error with its place in our grammar, and ends it with an excerpt.
pub fn summary(error: impl ToString) -> String {
    let error = error.to_string();
    let line = error.lines().next().unwrap_or_default();
    let cause = line.rsplit_once("failed to compile JSON schema: ").map_or(line, |(_, cause)| cause);
    format!("{cause:.300}")
}
