//! Real chat templates on a vocabulary of single bytes and the templates' markers. Token n < 256 is byte n.

use terrace_text::{Specials, Text, TokenKind, Vocabulary};

pub const GRANITE: &str = include_str!("data/templates/granite-3.1.jinja");
pub const QWEN3: &str = include_str!("data/templates/qwen3.jinja");
pub const QWEN3_CODER: &str = include_str!("data/templates/qwen3-coder.jinja");
pub const QWEN3_5: &str = include_str!("data/templates/qwen3.5.jinja");
pub const GPT_OSS: &str = include_str!("data/templates/gpt-oss.jinja");
pub const GEMMA_4: &str = include_str!("data/templates/gemma-4.jinja");
pub const GLM_4_5: &str = include_str!("data/templates/glm-4.5.jinja");
pub const GLM_4_7: &str = include_str!("data/templates/glm-4.7.jinja");
pub const FLINT: &str = include_str!("data/templates/flint.jinja");
pub const MINIMAX_M2: &str = include_str!("data/templates/minimax-m2.jinja");

const SPECIAL: [&str; 6] = [
    "<|im_end|>",
    "<|im_start|>",
    "<|end_of_text|>",
    "<|start_of_role|>",
    "<|end_of_role|>",
    "<|tool_call|>",
];
const ADDED: [&str; 4] = ["<think>", "</think>", "<tool_call>", "</tool_call>"];
/// Those of gpt-oss, Gemma, GLM and MiniMax, typed as in their files. A model has those that its template spells.
const OTHER_SPECIAL: &str = "<|start|> <|channel|> <|message|> <|end|> <|call|> <|return|> <|turn> <turn|> <|think|> \
                             <|system|> <|user|> <|assistant|> <|observation|> ]~b] [e~[";
const OTHER_ADDED: &str = r#"<|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|>
                             <arg_key> </arg_key> <arg_value> </arg_value> <minimax:tool_call> </minimax:tool_call>"#;
pub const END: u32 = 256;

pub fn model(template: &str) -> Text {
    with_tokens(template, &[])
}

/// The further tokens are numbered after all others.
pub fn with_tokens(template: &str, further: &[&str]) -> Text {
    with_typed_tokens(
        template,
        &Vec::from_iter(further.iter().map(|&text| (text, TokenKind::Added))),
        |_, kind| kind,
    )
}

/// `retype` may give any token another kind.
pub fn with_typed_tokens(
    template: &str,
    further: &[(&str, TokenKind)],
    retype: impl Fn(&str, TokenKind) -> TokenKind,
) -> Text {
    let mut invisible = '\u{100}'..;
    let spell = |byte: u8| match byte {
        b'!'..=b'~' | 0xA1..=0xAC | 0xAE.. => char::from(byte).to_string(),
        _ => invisible.next().unwrap().to_string(),
    };
    let alphabet: Vec<String> = (0..=255).map(spell).collect();
    let tokens = alphabet.iter().map(|text| (text.as_str(), TokenKind::Normal));
    let tokens = tokens.chain(SPECIAL.map(|text| (text, TokenKind::Special)));
    let tokens = tokens.chain(ADDED.map(|text| (text, TokenKind::Added)));
    let spelled = |texts: &'static str| texts.split_whitespace().filter(|text| template.contains(text));
    // Only the model writes this one.
    let constrain = template.contains("<|message|>").then_some("<|constrain|>");
    let tokens = tokens.chain(spelled(OTHER_SPECIAL).chain(constrain).map(|text| (text, TokenKind::Special)));
    let tokens = tokens.chain(spelled(OTHER_ADDED).map(|text| (text, TokenKind::Added)));
    let tokens =
        tokens.map(|(text, kind)| (text, retype(text, kind))).chain(further.iter().copied()).collect();
    let chat_template = Some(template).filter(|source| !source.is_empty());
    Text::new(&Vocabulary {
        pre_tokenizer: "refact",
        tokens,
        eos: Some(END),
        chat_template,
        ..Default::default()
    })
    .unwrap()
}

pub fn encode(model: &Text, text: &str) -> Vec<u32> {
    model.tokenizer().encode(text, Specials::Tokens, usize::MAX, &Default::default()).unwrap()
}

pub fn decode(model: &Text, ids: &[u32]) -> String {
    String::from_utf8(ids.iter().flat_map(|&id| model.tokenizer().bytes(id)).copied().collect()).unwrap()
}
