//! Finds NVRTC, and compiles a program to a CUBIN. PTX will not do: an older driver rejects it.

use std::ffi::CString;
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use anyhow::{Result, ensure};
use cudarc::nvrtc::sys::{self, nvrtcResult};

/// Nothing is fused or flushed unless the source says so: the bits must equal the CPU's.
pub(crate) const OPTIONS: [&str; 7] = [
    "--std=c++17",
    "--fmad=false",
    "--ftz=false",
    "--prec-div=true",
    "--prec-sqrt=true",
    "-default-device",
    "--diag-suppress=177",
];

const NEWEST_MAJOR: u32 = 13;

/// Where NVIDIA's packages and PyPI's put it, off the loader's path. `*` stands for any ending of a name.
const USUAL_FOLDERS: [&str; 4] = [
    "/usr/local/cuda*/lib64",
    "/opt/cuda/lib64",
    "/usr/local/lib/python3*/dist-packages/nvidia/cu*/lib",
    "~/.local/lib/python3*/site-packages/nvidia/cu*/lib",
];

/// An error if there is none, or if the driver could not load what it compiles.
pub fn nvrtc_version() -> Result<(u32, u32)> {
    static FOUND: OnceLock<bool> = OnceLock::new();
    let driver_major = crate::driver_version().map_or(NEWEST_MAJOR, |(major, _)| major);
    let package = if driver_major < NEWEST_MAJOR { "nvidia-cuda-nvrtc-cu12" } else { "nvidia-cuda-nvrtc" };
    let advice = format!(
        "install it with `pip install --user {package}` or NVIDIA's cuda-nvrtc package, or name its folder in LD_LIBRARY_PATH"
    );
    ensure!(
        *FOUND.get_or_init(|| find(driver_major.min(NEWEST_MAJOR))),
        "no NVRTC: libnvrtc.so.13 or .12 was not found ({advice})"
    );
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the library is there, and the pointers are to locals.
    check(unsafe { sys::nvrtcVersion(&mut major, &mut minor) })?;
    ensure!(
        major as u32 <= driver_major,
        "NVRTC {major}.{minor} is too new for a driver of CUDA {driver_major}, which needs its own ({advice})"
    );
    Ok((major as u32, minor as u32))
}

/// Folders off the loader's path count only with a version that the driver can use.
fn find(newest_major: u32) -> bool {
    // SAFETY: NVRTC's initializers are harmless.
    let present = || unsafe { sys::is_culib_present() };
    let home = std::env::home_dir().unwrap_or_default();
    let mut folders = USUAL_FOLDERS.iter().flat_map(|pattern| match pattern.strip_prefix("~/") {
        Some(rest) => matching(&home, rest),
        None => matching(Path::new("/"), &pattern[1..]),
    });
    let names: Vec<_> = (12..=newest_major)
        .flat_map(|major| [format!("libnvrtc-builtins.so.{major}*"), format!("libnvrtc.so.{major}*")])
        .collect();
    // Once a library is loaded by its path, the loader finds it by its name.
    present()
        || folders.any(|folder| {
            for library in names.iter().flat_map(|name| matching(&folder, name)) {
                // SAFETY: as above.
                std::mem::forget(unsafe { libloading::Library::new(&library) });
            }
            present()
        })
}

/// In descending order, so that newer versions come first.
fn matching(root: &Path, pattern: &str) -> Vec<PathBuf> {
    let mut paths = pattern.split('/').fold(vec![root.to_owned()], |folders, part| {
        let entries = folders.iter().filter_map(|folder| folder.read_dir().ok()).flatten().flatten();
        let fits = |name: &str| part.strip_suffix('*').map_or(name == part, |start| name.starts_with(start));
        entries
            .filter(|entry| entry.file_name().to_str().is_some_and(fits))
            .map(|entry| entry.path())
            .collect()
    });
    paths.sort_by(|a, b| b.cmp(a));
    paths
}

fn check(result: nvrtcResult) -> Result<()> {
    ensure!(result == nvrtcResult::NVRTC_SUCCESS, "NVRTC failed with {result:?}");
    Ok(())
}

pub(crate) fn compile(source: &str, capability: u32) -> Result<Vec<u8>> {
    let (major, minor) = nvrtc_version()?;
    let source = CString::new(source)?;
    let target = format!("--gpu-architecture=sm_{capability}");
    let options = OPTIONS.into_iter().chain([&*target]).map(CString::new).collect::<Result<Vec<_>, _>>()?;
    let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
    let (mut program, mut log_bytes, mut cubin_bytes) = (null_mut(), 0, 0);
    // SAFETY: the strings outlive the calls, and each buffer has the size that NVRTC asked for.
    unsafe {
        check(sys::nvrtcCreateProgram(
            &mut program,
            source.as_ptr(),
            c"terrace".as_ptr(),
            0,
            null(),
            null(),
        ))?;
        let result = sys::nvrtcCompileProgram(program, options.len() as i32, options.as_ptr());
        check(sys::nvrtcGetProgramLogSize(program, &mut log_bytes))?;
        let mut log = vec![0u8; log_bytes];
        check(sys::nvrtcGetProgramLog(program, log.as_mut_ptr().cast()))?;
        ensure!(
            result == nvrtcResult::NVRTC_SUCCESS,
            "NVRTC {major}.{minor} cannot compile for sm_{capability}: {}",
            String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n'])
        );
        check(sys::nvrtcGetCUBINSize(program, &mut cubin_bytes))?;
        let mut cubin = vec![0u8; cubin_bytes];
        check(sys::nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast()))?;
        check(sys::nvrtcDestroyProgram(&mut program))?;
        Ok(cubin)
    }
}
