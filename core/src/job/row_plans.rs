//! A job's cache of compiled row copies. Every chunk of a prompt has the same rows, so most calls hit.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::Result;
use crate::plan::{Moves, Row};

const MAX_PLANS: usize = 1024;

/// Rows, and the size of their buffer.
type Key = (Vec<Row>, usize);

#[derive(Debug, Default)]
pub(super) struct RowPlans(Mutex<BTreeMap<Key, Arc<Moves>>>);

impl RowPlans {
    pub(super) fn get_or_compile(
        &self,
        rows: &[Row],
        buffer_bytes: usize,
        compile: impl FnOnce() -> Result<Moves>,
    ) -> Result<Arc<Moves>> {
        let key = (rows.to_vec(), buffer_bytes);
        if let Some(moves) = self.0.lock().get(&key) {
            return Ok(moves.clone());
        }
        let moves = Arc::new(compile()?);
        let mut plans = self.0.lock();
        if plans.len() < MAX_PLANS {
            plans.insert(key, moves.clone());
        }
        Ok(moves)
    }
}
