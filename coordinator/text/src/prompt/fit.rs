//! Rewrites the turns that a template would reject or skip. Each stays in its place, and changes at most the end
//! of the turn before it, so that a conversation that grows keeps its prompt's start.

use std::collections::HashSet;

use super::history::Turn;
use crate::conversation::Role;
use crate::protocol::Protocol;

/// What a template shows. With none of it, there are only a user and an assistant who take turns.
#[derive(Clone, Copy, Default)]
pub struct Abilities {
    /// A system message at the start.
    pub system: bool,
    /// Further system messages, in their places.
    pub later_systems: bool,
    pub calls: bool,
    /// A tool's result after its call.
    pub results: bool,
    /// A tool's result that follows no call.
    pub stray_results: bool,
    /// Two messages of the user in a row, and two of the assistant.
    pub repeats: bool,
    pub assistant_first: bool,
    /// A conversation without any message of the user.
    pub no_user: bool,
}

pub fn fit(turns: &[Turn], can: Abilities, protocol: &dyn Protocol) -> Vec<Turn> {
    let mut fitted: Vec<Turn> = Vec::new();
    // Whether any turn but a system message has come, and whether results may follow the last one.
    let (mut has_started, mut awaits_results) = (false, false);
    let turns =
        if can.calls && !protocol.has_parallel_calls() { one_call_a_turn(turns) } else { turns.into() };
    for mut turn in turns {
        let last_role = fitted.last().map(|last| last.role);
        let makes_calls = turn.role == Role::Assistant && !turn.calls.is_empty();
        let are_calls_shown = makes_calls && can.calls;
        if !turn.calls.is_empty() && !are_calls_shown {
            append(&mut turn.text, &protocol.write_calls(&std::mem::take(&mut turn.calls)));
        }
        let mut joins_last = false;
        match turn.role {
            Role::System if can.later_systems => {}
            Role::System if can.system && !has_started => joins_last = last_role.is_some(),
            // As a turn of the user it would make a template drop the reasoning of the task in hand.
            Role::System if matches!(last_role, Some(Role::User | Role::Tool)) => joins_last = true,
            Role::System => turn.role = Role::User,
            Role::Tool if can.results && (awaits_results || can.stray_results && has_started) => {}
            Role::Tool => (turn.role, turn.text) = (Role::User, format!("[A tool's result]\n{}", turn.text)),
            Role::Assistant if !has_started && !can.assistant_first => fitted.push(Turn::new(Role::User, "")),
            Role::Assistant | Role::User => {}
        }
        joins_last |=
            !can.repeats && last_role == Some(turn.role) && matches!(turn.role, Role::User | Role::Assistant);
        has_started |= turn.role != Role::System;
        awaits_results = makes_calls || awaits_results && (turn.role == Role::Tool || joins_last);
        match fitted.last_mut().filter(|_| joins_last) {
            Some(last) => join(last, turn),
            None => fitted.push(turn),
        }
    }
    if !can.no_user && !fitted.iter().any(|turn| turn.role == Role::User) {
        let systems = fitted.iter().take_while(|turn| turn.role == Role::System).count();
        fitted.insert(systems, Turn::new(Role::User, ""));
    }
    fitted
}

/// Gives each call a turn of its own, which its result follows. The results are in the calls' order, but a call may
/// have none.
fn one_call_a_turn(turns: &[Turn]) -> Vec<Turn> {
    let mut split = Vec::new();
    for group in turns.chunk_by(|_, next| next.role == Role::Tool) {
        let (mut first, mut results) = (group[0].clone(), group[1..].iter().cloned().peekable());
        if first.calls.len() > 1 && first.role == Role::Assistant {
            let ids: HashSet<&String> = group[0].calls.iter().map(|call| &call.id).collect();
            for call in std::mem::take(&mut first.calls) {
                let result = results.next_if(|next| next.call_id == call.id || !ids.contains(&next.call_id));
                split.push(Turn {
                    calls: vec![call],
                    ..std::mem::replace(&mut first, Turn::new(Role::Assistant, ""))
                });
                split.extend(result);
            }
        } else {
            split.push(first);
        }
        split.extend(results);
    }
    split
}

/// The last resort: one message of the user that tells the whole conversation. A turn that is to be continued
/// stays apart.
pub fn transcript(turns: &[Turn], keeps_last: bool, protocol: &dyn Protocol) -> Vec<Turn> {
    let (told, kept) = turns.split_at(turns.len().saturating_sub(keeps_last.into()));
    let mut whole = Turn::new(Role::User, "");
    for turn in told {
        append(&mut whole.text, &format!("{:?}: {}", turn.role, turn.text));
        if !turn.calls.is_empty() {
            append(&mut whole.text, &protocol.write_calls(&turn.calls));
        }
    }
    [&[whole], kept].concat()
}

fn join(last: &mut Turn, next: Turn) {
    append(&mut last.text, &next.text);
    append(&mut last.reasoning, &next.reasoning);
    last.calls.extend(next.calls);
    last.is_from_user |= next.is_from_user;
}

fn append(text: &mut String, more: &str) {
    if !text.is_empty() && !more.is_empty() {
        text.push_str("\n\n");
    }
    text.push_str(more);
}
