//! Declares a struct or constant once, for Rust and for CUDA, so that the two layouts cannot drift.

use std::marker::PhantomData;

/// An address of `T`s that a kernel can use. Zero is none.
#[repr(transparent)]
#[derive(Debug)]
pub struct Ptr<T>(pub u64, PhantomData<fn() -> T>);

impl<T> Ptr<T> {
    pub const NULL: Self = Self::at(0);

    pub const fn at(address: u64) -> Self {
        Self(address, PhantomData)
    }

    pub fn skip(self, count: usize) -> Self {
        Self::at(self.0 + (count * size_of::<T>()) as u64)
    }

    pub fn only_if(self, wanted: bool) -> Self {
        if wanted { self } else { Self::NULL }
    }
}

impl<T> Clone for Ptr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Ptr<T> {}

impl<T> Default for Ptr<T> {
    fn default() -> Self {
        Self::NULL
    }
}

pub(crate) trait CudaType {
    fn name() -> String;
}

macro_rules! same_name {
    ($($ty:ty = $name:literal),*) => {
        $(impl CudaType for $ty {
            fn name() -> String {
                $name.into()
            }
        })*
    };
}

same_name!(u8 = "u8", u16 = "u16", u32 = "u32", u64 = "u64", f32 = "float", terrace_scalar::Block = "Block");

impl<T: CudaType> CudaType for Ptr<T> {
    fn name() -> String {
        format!("{}*", T::name())
    }
}

impl<T: CudaType, const N: usize> CudaType for [T; N] {
    fn name() -> String {
        format!("Array<{}, {N}>", T::name())
    }
}

pub(crate) const BASICS: &str = "
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
template <class T, int N> using Array = T[N];
struct alignas(16) Block { u32 q[8]; float scale, total; int sums[2]; };
#define KERNEL extern \"C\" __global__ void
";

/// Defines the items, and `declarations()`, which gives them in CUDA.
macro_rules! shared {
    (
        constants { $($(#[$constant_doc:meta])* $constant:ident = $value:expr;)* }
        $($(#[$doc:meta])* struct $name:ident { $($(#[$field_doc:meta])* $field:ident: $ty:ty,)* })*
    ) => {
        $($(#[$constant_doc])* pub const $constant: usize = $value;)*
        $(
            $(#[$doc])*
            #[repr(C)]
            #[derive(Clone, Copy, Debug, Default)]
            pub struct $name { $($(#[$field_doc])* pub $field: $ty,)* }

            impl $crate::shared::CudaType for $name {
                fn name() -> String {
                    stringify!($name).into()
                }
            }
        )*

        pub(crate) fn declarations() -> String {
            let mut text = String::from($crate::shared::BASICS);
            $(text += &format!("constexpr u32 {} = {};\n", stringify!($constant), $constant);)*
            $(
                let fields = [$(format!("{} {};", <$ty as $crate::shared::CudaType>::name(), stringify!($field))),*];
                let (name, bytes) = (stringify!($name), size_of::<$name>());
                text += &format!("struct {name} {{ {} }};\nstatic_assert(sizeof({name}) == {bytes});\n", fields.join(" "));
            )*
            text
        }
    };
}

pub(crate) use shared;
