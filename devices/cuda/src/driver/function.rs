//! A kernel that the driver has compiled from PTX.

use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys;
use kvrelay_core::Result;

use super::{Context, Stream};

pub(crate) struct Function {
    context: Arc<Context>,
    module: usize,
    handle: usize,
}

impl Function {
    pub(crate) fn load(context: &Arc<Context>, ptx: &CStr, name: &CStr) -> Result<Self> {
        let (_entered, mut module, mut handle) = (context.enter()?, null_mut(), null_mut());
        // SAFETY: it reads a string with its zero, and writes to a local.
        unsafe { call!(cuModuleLoadData(&mut module, ptx.as_ptr().cast())) }?;
        let mut function = Self { context: context.clone(), module: module as usize, handle: 0 };
        // SAFETY: the same, and the module is ours.
        unsafe { call!(cuModuleGetFunction(&mut handle, module, name.as_ptr())) }?;
        function.handle = handle as usize;
        Ok(function)
    }

    /// # Safety
    /// `T` is the kernel's one parameter, and the kernel may touch what `parameter` names until the
    /// stream has finished it.
    pub(crate) unsafe fn launch<T>(
        &self,
        stream: &Stream,
        [blocks, threads]: [u32; 2],
        parameter: &T,
    ) -> Result<()> {
        let _entered = self.context.enter()?;
        let mut parameters = [std::ptr::from_ref(parameter).cast_mut().cast()];
        let (function, stream) = (self.handle as sys::CUfunction, stream.handle as sys::CUstream);
        // SAFETY: the handles are ours. The driver copies the parameter before it returns, and our
        // caller vouches for its contents.
        unsafe {
            call!(cuLaunchKernel(
                function,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                0,
                stream,
                parameters.as_mut_ptr(),
                null_mut()
            ))
        }
    }
}

impl Drop for Function {
    fn drop(&mut self) {
        // SAFETY: the module is ours, and is unloaded once. Each call of the device has waited for its
        // launches.
        self.context.release(|| unsafe { call!(cuModuleUnload(self.module as sys::CUmodule)) });
    }
}
