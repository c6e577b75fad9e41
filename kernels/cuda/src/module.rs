//! Compiles the kernels for one model and card, and keeps the result on disk.

use std::ffi::CString;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::ptr::null_mut;

use anyhow::{Context, Result};
use cudarc::driver::sys::{self, CUfunction_attribute as Attribute};
use terrace_scalar::TensorType;

use crate::driver::call;
use crate::{Card, args, nvrtc};

macro_rules! sources {
    ($($name:literal),*) => {
        concat!($("#line 1 \"", $name, "\"\n", include_str!(concat!("../device/", $name))),*)
    };
}

/// Two programs, which compile side by side.
const PRODUCTS: &str = sources!("common.cuh", "mma.cuh", "types.cuh", "segment.cuh", "product.cu");
const LAYERS: &str =
    sources!("common.cuh", "mma.cuh", "attention.cu", "route.cu", "residual.cu", "window.cu");

/// What is compiled in.
#[derive(Clone, Debug)]
pub struct Specialization {
    pub types: Vec<TensorType>,
    pub hidden: usize,
    pub experts: usize,
    pub experts_used: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub kv_f32: bool,
}

impl Specialization {
    /// Queries in a tile of `AttentionForm::Whole`: as many as the registers hold.
    pub(crate) fn whole_queries(&self) -> usize {
        if self.kv_f32 { 16 } else { (8192 / self.head_size).min(64) }
    }

    /// The size of a query's partial result.
    pub fn partial_floats(&self) -> usize {
        self.head_size + 4
    }

    pub(crate) fn plan_threads(&self) -> usize {
        self.experts.next_multiple_of(32).max(256)
    }

    pub(crate) fn programs(&self) -> [String; 2] {
        let types: Vec<_> = self.types.iter().map(|ty| format!("TYPE({}, {})", ty.id(), ty.name())).collect();
        let shapes = [
            ("HIDDEN", self.hidden),
            ("EXPERTS", self.experts),
            ("EXPERTS_USED", self.experts_used),
            ("HEADS", self.heads),
            ("KV_HEADS", self.kv_heads),
            ("HEAD_SIZE", self.head_size),
            ("KV_F32", self.kv_f32.into()),
            ("WHOLE_QUERIES", self.whole_queries()),
            ("PARTIAL_FLOATS", self.partial_floats()),
            ("PLAN_THREADS", self.plan_threads()),
        ];
        let shapes = shapes.map(|(name, value)| format!("#define {name} {value}\n")).concat();
        let declarations = args::declarations();
        [
            format!("#define TYPES {}\n{declarations}{PRODUCTS}", types.join(" ")),
            format!("{shapes}{declarations}{LAYERS}"),
        ]
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Kernel {
    pub name: &'static str,
    pub raw: sys::CUfunction,
}

// SAFETY: driver handles may be used from any thread, and modules are never unloaded.
unsafe impl Send for Kernel {}

macro_rules! kernels {
    (products: $($product:ident),*; layers: $($layer:ident),*) => {
        pub struct Kernels {
            pub shapes: Specialization,
            pub(crate) card: Card,
            $(pub(crate) $product: Kernel,)*
            $(pub(crate) $layer: Kernel,)*
        }

        impl Kernels {
            fn from_modules(card: Card, shapes: Specialization, [products, layers]: [Module; 2]) -> Result<Self> {
                Ok(Self {
                    shapes,
                    card,
                    $($product: products.kernel(stringify!($product), card.most_shared_bytes()?)?,)*
                    $($layer: layers.kernel(stringify!($layer), 0)?,)*
                })
            }
        }
    };
}

kernels! {
    products: project_narrow, project_wide, gate_up_narrow, gate_up_wide, down_narrow, down_wide;
    layers: store_heads, attend_pieces, attend_whole, merge_parts, pick_experts, plan, mark_time, add_and_norm,
        copy_ranges, begin_window, scan_logits, end_window
}

impl Kernels {
    pub fn load(card: Card, shapes: Specialization, cache_dir: &Path) -> Result<Self> {
        let [products, layers] = shapes.programs();
        let (products, layers) = std::thread::scope(|scope| {
            let layers = scope.spawn(|| cached(&layers, card.capability, cache_dir));
            (cached(&products, card.capability, cache_dir), layers.join().expect("compiling does not panic"))
        });
        Self::from_modules(card, shapes, [Module::load(card, &products?)?, Module::load(card, &layers?)?])
    }
}

struct Module(sys::CUmodule);

impl Module {
    fn load(card: Card, cubin: &[u8]) -> Result<Self> {
        card.bind()?;
        let mut raw = null_mut();
        // SAFETY: the image is whole: it comes from NVRTC, or from the cache with its checksum.
        unsafe { call!(cuModuleLoadData(&mut raw, cubin.as_ptr().cast())) }.context(
            "the driver refuses the compiled kernels; it must support NVRTC's major version of CUDA",
        )?;
        Ok(Self(raw))
    }

    fn kernel(&self, name: &'static str, dynamic_shared_bytes: u32) -> Result<Kernel> {
        let (mut raw, c_name) = (null_mut(), CString::new(name)?);
        let attribute = Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the module is loaded, and the pointers are to locals.
        unsafe {
            call!(cuModuleGetFunction(&mut raw, self.0, c_name.as_ptr())).context(name)?;
            call!(cuFuncSetAttribute(raw, attribute, dynamic_shared_bytes as i32)).context(name)?;
        }
        Ok(Kernel { name, raw })
    }
}

fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// A file is the CUBIN and then its checksum. One that is missing or damaged is compiled again.
pub(crate) fn cached(source: &str, capability: u32, cache_dir: &Path) -> Result<Vec<u8>> {
    let key = digest((source, nvrtc::OPTIONS, nvrtc::nvrtc_version()?));
    let path = cache_dir.join(format!("sm_{capability}-{key:016x}.cubin"));
    let file = std::fs::read(&path).unwrap_or_default();
    if let Some((cubin, checksum)) = file.split_last_chunk()
        && digest(cubin) == u64::from_le_bytes(*checksum)
    {
        return Ok(cubin.to_vec());
    }
    tracing::info!("compiling kernels for sm_{capability}; they are kept for the next start");
    let cubin = nvrtc::compile(source, capability)?;
    let draft = path.with_extension(format!("{}.part", std::process::id()));
    let saved = std::fs::create_dir_all(cache_dir)
        .and_then(|()| std::fs::write(&draft, [&cubin[..], &digest(&cubin[..]).to_le_bytes()].concat()))
        .and_then(|()| std::fs::rename(&draft, &path));
    if let Err(error) = saved {
        tracing::warn!("cannot keep compiled kernels in {}: {error}", cache_dir.display());
    }
    Ok(cubin)
}
