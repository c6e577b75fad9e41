//! Textbook formulas in f64.

pub const EPSILON: f32 = 1e-6;

pub fn wide(values: &[f32]) -> Vec<f64> {
    values.iter().map(|&value| f64::from(value)).collect()
}

pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

pub fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

pub fn silu(x: f64) -> f64 {
    x * sigmoid(x)
}

/// With the first of the weights.
pub fn norm(row: &[f64], weights: &[f32]) -> Vec<f64> {
    let rms = (dot(row, row) / row.len() as f64 + f64::from(EPSILON)).sqrt();
    row.iter().zip(wide(weights)).map(|(x, weight)| x / rms * weight).collect()
}

#[track_caller]
pub fn assert_close(actual: &[f32], exact: &[f64], bound: f64) {
    assert_eq!(actual.len(), exact.len());
    for (index, (actual, exact)) in wide(actual).iter().zip(exact).enumerate() {
        assert!((actual - exact).abs() < bound, "value {index} is {actual}, not {exact}");
    }
}
