//! The routes that describe the model, each in the form that one server's clients know.

use axum::Json;
use axum::extract::State;
use serde_json::{Value, json};

use crate::error::Error;
use crate::front::Front;

/// A list for both OpenAI's and Anthropic's SDK.
pub async fn list(front: State<Front>) -> Result<Json<Value>, Error> {
    let Json(model) = get(front).await?;
    let id = &model["id"];
    Ok(Json(json!({"object": "list", "data": [model], "has_more": false, "first_id": id, "last_id": id})))
}

/// Every name means the one model, as it does in a request.
pub async fn get(State(front): State<Front>) -> Result<Json<Value>, Error> {
    let model = front.service()?.model();
    Ok(Json(json!({
        "id": model.name,
        "object": "model",
        "created": 0,
        "owned_by": "terrace",
        "max_model_len": model.context_tokens,
        "type": "model",
        "display_name": model.name,
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
        "max_input_tokens": model.context_tokens,
        "max_tokens": model.context_tokens,
    })))
}

/// vLLM's, which lm-eval reads.
pub async fn tokenizer_info(State(front): State<Front>) -> Result<Json<Value>, Error> {
    let model = front.service()?.model();
    Ok(Json(json!({
        "bos_token": model.bos_token,
        "eos_token": model.eos_token,
        "chat_template": model.supports_chat.then_some(model.chat_template),
        "model_max_length": model.context_tokens,
    })))
}

/// llama.cpp's.
pub async fn props(State(front): State<Front>) -> Result<Json<Value>, Error> {
    let model = front.service()?.model();
    let sampling = model.chat_sampling.unwrap_or_default();
    let params = json!({
        "temperature": sampling.temperature.unwrap_or(1.0),
        "top_k": sampling.top_k.unwrap_or(0),
        "top_p": sampling.top_p.unwrap_or(1.0),
        "min_p": sampling.min_p.unwrap_or(0.0),
        "repeat_penalty": sampling.repetition_penalty.unwrap_or(1.0),
    });
    Ok(Json(json!({
        "default_generation_settings": {"n_ctx": model.context_tokens, "params": params},
        "total_slots": model.parallel,
        "model_alias": model.name,
        // Clients show this as the model's name. The real path is not theirs to know.
        "model_path": model.name,
        "chat_template": model.chat_template,
        "chat_template_caps": {"supports_tools": model.supports_tools, "supports_tool_calls": model.supports_tools},
        "bos_token": model.bos_token.unwrap_or_default(),
        "eos_token": model.eos_token.unwrap_or_default(),
        "modalities": {"vision": model.supports_images, "audio": false},
        "build_info": concat!("terrace ", env!("CARGO_PKG_VERSION")),
    })))
}
