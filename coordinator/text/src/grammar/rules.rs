//! A grammar in the making. Each method returns an expression, and adds the rules that the expression needs.

use std::collections::HashMap;

use crate::literal::quote;
use crate::schema::Refusal;
use crate::tokenizer::Tokenizer;

pub const ANY_TEXT: &str = "/(?s:.*)/";
const MAX_BYTES: usize = 4 << 20;
/// A rule's parameter has this many bits, each of which can note that a member was written.
const GROUP_MEMBERS: usize = 64;

pub struct Rules<'a> {
    tokenizer: &'a Tokenizer,
    text: String,
    named: usize,
    /// The name of each rule by its attributes and body, so that equal rules are written once.
    names: HashMap<String, String>,
}

/// The members of an object, or the arguments of a call: each at most once, in any order.
#[derive(Default)]
pub struct Members {
    pub listed: Vec<Member>,
    /// A member that is not listed, of which there may be any number.
    pub other: Option<String>,
    /// The fewest and the most members. See `can_count`.
    pub count: (usize, Option<usize>),
    /// The required members keep their order, and come before any other.
    pub keeps_order: bool,
}

impl Members {
    /// Whether `count` can be enforced on an object with so many listed members, and perhaps others.
    pub fn can_count(listed: usize, has_others: bool) -> bool {
        listed == 0 || listed < GROUP_MEMBERS && !has_others
    }
}

pub struct Member {
    pub expression: String,
    pub is_required: bool,
}

impl<'a> Rules<'a> {
    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, text: String::new(), named: 0, names: HashMap::new() }
    }

    pub fn check_size(&self) -> Result<(), Refusal> {
        if self.text.len() > MAX_BYTES { Err("its grammar is too large".into()) } else { Ok(()) }
    }

    pub fn finish(self, start: &str) -> String {
        format!("start: {start}\n{}", self.text)
    }

    /// A name for a rule that is defined later, so that its body can refer to it.
    pub fn reserve(&mut self) -> String {
        self.named += 1;
        format!("rule_{}", self.named)
    }

    pub fn define(&mut self, head: &str, body: &str) {
        self.text += &format!("{head}: {body}\n");
    }

    pub fn rule(&mut self, body: &str) -> String {
        self.shared("", body, str::to_string)
    }

    /// A regular expression built of literals and other terminals, which the lexer matches as one.
    pub fn terminal(&mut self, body: &str) -> String {
        self.shared(" ", body, str::to_uppercase)
    }

    /// A terminal that ends at its first match.
    pub fn lazy(&mut self, body: &str) -> String {
        self.shared("[lazy]", body, str::to_string)
    }

    fn shared(&mut self, attributes: &str, body: &str, spell_name: fn(&str) -> String) -> String {
        let key = format!("{attributes}:{body}");
        if let Some(name) = self.names.get(&key) {
            return name.clone();
        }
        let name = spell_name(&self.reserve());
        self.define(&format!("{name}{attributes}"), body);
        self.names.insert(key, name.clone());
        name
    }

    /// A protocol's marker: the special tokens that it spells, and the text between them.
    pub fn marker(&self, text: &str) -> String {
        let parts = self
            .marker_parts(text)
            .map(|(part, special)| special.map_or_else(|| literal(part), |id| format!("<[{id}]>")));
        format!("({})", parts.collect::<Vec<_>>().join(" "))
    }

    fn marker_parts<'t>(&self, text: &'t str) -> impl Iterator<Item = (&'t str, Option<u32>)> {
        let parts = self.tokenizer.split_specials(text, &[]).into_iter();
        parts.map(|(part, id)| (part, id.filter(|&id| self.tokenizer.is_special_in_answers(id))))
    }

    /// Any text, up to and with the first `marker`. Parsers also read the spelling of its special token.
    pub fn text_through(&mut self, marker: &str) -> String {
        let spelled = self.lazy(&format!("{ANY_TEXT} {}", literal(marker)));
        match self.marker_parts(marker).find_map(|(_, special)| special) {
            Some(_) => format!("({ANY_TEXT} {} | {spelled})", self.marker(marker)),
            None => spelled,
        }
    }

    /// `least` to `most` items with a separator between them.
    pub fn list(item: &str, separator: &str, least: usize, most: Option<usize>) -> String {
        let further = match most {
            Some(0) => return String::new(),
            Some(1) => String::new(),
            Some(most) => format!("({separator} {item}){{{},{}}}", least.saturating_sub(1), most - 1),
            None => format!("({separator} {item}){{{},}}", least.saturating_sub(1)),
        };
        format!("({item} {further}){}", if least == 0 { "?" } else { "" })
    }

    /// The members with `separator` between them, and then `close`.
    ///
    /// A fixed order would lose values: a model that starts with a later member could no longer write an
    /// earlier, optional one. So the rules carry a bit for each member that has been written. Past 64 members
    /// there are several groups, which follow one another.
    pub fn members(&mut self, members: &Members, separator: &str, close: &str) -> String {
        let (least, most) = members.count;
        if members.listed.is_empty() {
            let others = members.other.as_ref().map(|other| Self::list(other, separator, least, most));
            return format!("{} {close}", others.unwrap_or_default());
        }
        let mut next_group: Option<String> = None;
        let mut may_close = true;
        for group in members.listed.chunks(GROUP_MEMBERS).rev() {
            let (member_rule, after_rule) = (self.reserve(), self.reserve());
            // The required members take the low bits.
            let (required, optional): (Vec<_>, Vec<_>) = group.iter().partition(|member| member.is_required);
            let has_required = (!required.is_empty()).then(|| format!("is_ones([0:{}])", required.len()));
            let mut choices = Vec::new();
            for (bit, member) in required.iter().chain(&optional).enumerate() {
                let is_next = (members.keeps_order && member.is_required && bit > 0)
                    .then(|| format!("bit_set({})", bit - 1));
                // Optional members must leave room for the required ones.
                let has_room = most.filter(|_| !member.is_required).map(|most| {
                    format!(
                        "bit_count_lt([{}:64], {})",
                        required.len(),
                        most.saturating_sub(required.len()).min(63)
                    )
                });
                let condition = condition([Some(format!("bit_clear({bit})")), is_next, has_room]);
                choices.push(format!("{} {after_rule}::set_bit({bit}){condition}", member.expression));
            }
            let mut has_more = None;
            if let Some(next) = &next_group {
                choices.push(format!("{next}::0x0{}", condition([has_required.clone()])));
            } else if let Some(other) = &members.other {
                let condition = condition([has_required.clone().filter(|_| members.keeps_order)]);
                choices.push(format!("{other} {after_rule}::_{condition}"));
            } else {
                has_more = Some(match most.filter(|&most| most < group.len()) {
                    Some(most) => format!("bit_count_lt(_, {most})"),
                    None => format!("not(is_ones([0:{}]))", group.len()),
                });
            }
            self.define(&format!("{member_rule}::_"), &choices.join("\n | "));
            let mut after = vec![format!("{separator} {member_rule}::_{}", condition([has_more]))];
            let has_enough = (least > 0).then(|| format!("bit_count_ge(_, {least})"));
            after.extend(may_close.then(|| format!("{close}{}", condition([has_required, has_enough]))));
            self.define(&format!("{after_rule}::_"), &after.join("\n | "));
            may_close &= required.is_empty();
            next_group = Some(member_rule);
        }
        let some = next_group.map(|first| format!("{first}::0x0")).filter(|_| most != Some(0));
        let none = (may_close && least == 0).then(|| close.to_string());
        self.rule(&some.into_iter().chain(none).collect::<Vec<_>>().join(" | "))
    }
}

fn condition<const N: usize>(parts: [Option<String>; N]) -> String {
    let all = parts.into_iter().flatten().reduce(|left, right| format!("and({left}, {right})"));
    all.map(|all| format!(" %if {all}")).unwrap_or_default()
}

pub fn literal(text: &str) -> String {
    quote(text).replace('\x7F', r"\u007F")
}

/// What follows a terminal's expression so that it matches none of `texts`.
pub fn except<'a>(texts: impl Iterator<Item = &'a str>) -> String {
    either(texts.map(literal).collect()).map(|any| format!(" & ~{any}")).unwrap_or_default()
}

/// None if there is no choice.
pub fn either(choices: Vec<String>) -> Option<String> {
    (!choices.is_empty()).then(|| format!("({})", choices.join(" | ")))
}
