//! A store's calls leave the runtime's thread free.

use std::future::poll_fn;
use std::ops::ControlFlow;
use std::pin::pin;

use kvrelay::Result;
use kvrelay_store::{Delivery, Read, Write};

use super::{Handle, WHOLE, new_name, object};
use crate::sim::{CheckResult, blocks_in, require};

const METHODS: [&str; 4] = ["put", "get", "deliver", "delete"];
const ROUNDS: u32 = 16;

/// A contended lock can block any call now and then, so only a method that nearly always blocks fails.
pub(crate) async fn never_blocks(store: Handle, _: Handle) -> CheckResult {
    let mut blockings = [0; METHODS.len()];
    for _ in 0..ROUNDS {
        let name = new_name();
        let reads = vec![Read::new(name, WHOLE)];
        let blocked = [
            blocks(store.put(vec![Write::new(name, object(64 << 10, 6))])).await?,
            blocks(store.get(&reads)).await?,
            blocks(store.deliver(Delivery::new(reads.clone(), |_| ControlFlow::Continue(()))))
                .await?,
            blocks(store.delete(&[name])).await?,
        ];
        for (times, blocked) in blockings.iter_mut().zip(blocked) {
            *times += u32::from(blocked);
        }
    }
    for (method, times) in METHODS.into_iter().zip(blockings) {
        require!(
            times < ROUNDS - 2,
            Costly,
            "`{method}` has blocked the runtime's thread in {times} of {ROUNDS} calls"
        );
    }
    Ok(())
}

/// Runs `call`, and says whether any poll of it has blocked.
async fn blocks<T>(call: impl Future<Output = Result<T>>) -> Result<bool> {
    let (mut call, mut blocked) = (pin!(call), false);
    let result = poll_fn(|context| {
        let (poll, blocked_now) = blocks_in(|| call.as_mut().poll(context));
        blocked |= blocked_now;
        poll
    });
    result.await.map(|_| blocked)
}
