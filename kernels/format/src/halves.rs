//! The f16 form in which devices hold a vision tower's matrices.

use half::f16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};

/// Rounds `values` to f16. With room for two *planes* in `bytes`, the second gets what the rounding left over, so that
/// their sum is exact to 22 bits.
pub fn to_halves(values: &[f32], bytes: &mut [u8]) {
    let halves: &mut [f16] = bytemuck::cast_slice_mut::<_, u16>(bytes).reinterpret_cast_mut();
    let (high, low) = halves.split_at_mut(values.len());
    high.convert_from_f32_slice(values);
    for ((low, high), value) in low.iter_mut().zip(high).zip(values) {
        *low = f16::from_f32(value - high.to_f32());
    }
}
