//! NVIDIA's libraries, and whether they suit the driver. cudarc panics on a missing one, so each is loaded here first.

use std::{ffi::c_int, mem, sync::LazyLock};

use libloading::Library;

/// CUDA 12.8 is the first that has every entry point that we call.
const OLDEST_DRIVER: i32 = 12_080;

/// Each library's name, and its major CUDA version if it was found.
type Found = [(&'static str, Option<i32>); 2];

pub(super) static LIBRARIES: LazyLock<Found> = LazyLock::new(|| {
    let (mut nvrtc, mut minor) = (0, 0);
    // SAFETY: each library is loaded before its first use.
    unsafe {
        let has_nvrtc = load("nvrtc") && cudarc::nvrtc::sys::nvrtcVersion(&mut nvrtc, &mut minor).result().is_ok();
        let blas = load("cublasLt").then(|| cudarc::cublaslt::sys::cublasLtGetCudartVersion() as i32 / 1000);
        [("libnvrtc", has_nvrtc.then_some(nvrtc)), ("libcublasLt", blas)]
    }
});

/// Loads the file that cudarc will choose, for good. Its own probe would unload it again, and cuBLASLt is slow to load.
pub(super) fn load(name: &str) -> bool {
    // SAFETY: loading NVIDIA's libraries runs only their own initialisers.
    let open = |file| unsafe { Library::new(file) }.ok();
    cudarc::get_lib_name_candidates(name).into_iter().find_map(open).map(mem::forget).is_some()
}

/// What is wrong, if anything. `driver` is 12080 for one that supports CUDA 12.8.
pub(super) fn fault(driver: i32, libraries: &Found) -> Option<String> {
    let supports = format!("the NVIDIA driver supports CUDA {}.{}", driver / 1000, driver % 1000 / 10);
    if driver < OLDEST_DRIVER {
        return Some(format!("{supports}: upgrade it to one for 12.8 or later"));
    }
    libraries.iter().find_map(|&(name, major)| match major {
        None => Some(format!("{name} was not found: install CUDA and add it to LD_LIBRARY_PATH")),
        // Within one major version, any driver runs any library.
        Some(major) if major > driver / 1000 => Some(format!(
            "{supports}, but {name} is from CUDA {major}: upgrade the driver (CUDA 13 needs R580), or put CUDA {}'s \
             libraries in its place",
            driver / 1000
        )),
        Some(_) => None,
    })
}

/// Such as `2.30.7`, or `None` if NCCL is not on the library path.
pub fn nccl_version() -> Option<String> {
    let mut code = 0;
    // SAFETY: NCCL's initialisers ask nothing of us, and the type is that of `nccl.h`.
    let status = unsafe {
        let library = Library::new("libnccl.so.2").or_else(|_| Library::new("libnccl.so")).ok()?;
        library.get::<unsafe extern "C" fn(*mut c_int) -> c_int>("ncclGetVersion").ok()?(&mut code)
    };
    (status == 0).then(|| format!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_driver_must_be_as_new_as_its_libraries_major_version() {
        let with = |driver, nvrtc, blas| fault(driver, &[("libnvrtc", nvrtc), ("libcublasLt", blas)]);
        for (driver, major) in [(12_080, 12), (13_000, 12), (13_000, 13)] {
            assert_eq!(with(driver, Some(major), Some(major)), None);
        }
        assert!(with(12_080, Some(12), Some(13)).unwrap().contains("CUDA 12.8, but libcublasLt is from CUDA 13"));
        assert!(with(12_040, Some(12), Some(12)).unwrap().contains("12.8 or later"));
        assert!(with(13_000, None, Some(13)).unwrap().contains("libnvrtc was not found"));
    }
}
