//! A whole handoff over NIXL, against one bare READ whose descriptor lists are already made.

#![allow(unsafe_code)]

use kvrelay::geometry::PageOrder;
use nixl_sys::{
    Agent, AgentConfig, MemType, MemoryRegion, NixlDescriptor, RegistrationHandle, ThreadSync,
    XferDescList, XferOp,
};
use serde_json::json;

use super::hand_off;
use crate::Outcome;
use crate::engine::Engine;
use crate::measure::{Times, timed};
use crate::pool::{Pool, Shape, TOKENS};

pub(super) fn equal() -> Outcome<Times> {
    compare(Shape::PLAIN, Shape::PLAIN)
}

pub(super) fn resharded() -> Outcome<Times> {
    let to = Shape { order: PageOrder::TokenMajor, ..Shape::PLAIN };
    compare(Shape { tp: 4, ..to }, to)
}

fn compare(from: Shape, to: Shape) -> Outcome<Times> {
    let (source, target) = (Pool::filled(from, 1)?, Pool::filled(to, 2)?);
    // Starting the engines loads NIXL's library, which the bare agents need too.
    let mut prefiller = Engine::start(&source, "NixlConnector", json!({}))?;
    let mut decoder = Engine::start(&target, "NixlConnector", json!({}))?;
    let (holder, reader) = (Bare::new("holder", &source)?, Bare::new("reader", &target)?);
    let holder_name = reader.agent.load_remote_md(&holder.agent.get_local_md()?)?;

    // With equal shapes a page is one run. Otherwise a run is one rank's heads of one token.
    let runs_per_page = if from.tp == to.tp { 1 } else { to.block };
    let run_bytes = from.page_bytes() / runs_per_page;
    let (mut remote, mut local) =
        (XferDescList::new(MemType::Dram)?, XferDescList::new(MemType::Dram)?);
    for rank in 0..from.tp {
        for (theirs, ours) in source.pages(rank, TOKENS).into_iter().zip(target.pages(0, TOKENS)) {
            for run in 0..runs_per_page {
                remote.add_desc(theirs + run * run_bytes, run_bytes, 0);
                local.add_desc(ours + (run * from.tp + rank) * run_bytes, run_bytes, 0);
            }
        }
    }
    let baseline = || {
        target.spoil(TOKENS);
        let time = timed(|| {
            let agent = &reader.agent;
            let request =
                agent.create_xfer_req(XferOp::Read, &local, &remote, &holder_name, None)?;
            let mut in_progress = agent.post_xfer_req(&request, None)?;
            while in_progress {
                in_progress = !agent.get_xfer_status(&request)?.is_success();
            }
            Ok(())
        })?;
        target.check(TOKENS).map(|()| time)
    };
    Times::compare(|| hand_off(&mut prefiller, &mut decoder), baseline)
}

/// An agent with the connector's settings, and a pool registered.
struct Bare {
    _registrations: Vec<RegistrationHandle>,
    agent: Agent,
}

impl Bare {
    fn new(name: &str, pool: &Pool) -> Outcome<Self> {
        let settings = AgentConfig {
            thread_sync: ThreadSync::Strict,
            pthr_delay_us: 100_000,
            ..AgentConfig::default()
        };
        let agent = Agent::new_configured(name, &settings)?;
        let (_, mut params) = agent.get_plugin_params("UCX")?;
        params.set("engine_config", "NET_DEVICES=lo")?;
        agent.create_backend("UCX", &params)?;
        let regions = pool.ranks.iter().map(|it| Region(it.as_ptr() as usize, it.size() as usize));
        let registrations = regions.map(|region| agent.register_memory(&region, None));
        Ok(Self { _registrations: registrations.collect::<Result<_, _>>()?, agent })
    }
}

#[derive(Debug)]
struct Region(usize, usize);

impl MemoryRegion for Region {
    unsafe fn as_ptr(&self) -> *const u8 {
        self.0 as *const u8
    }

    fn size(&self) -> usize {
        self.1
    }
}

impl NixlDescriptor for Region {
    fn mem_type(&self) -> MemType {
        MemType::Dram
    }

    fn device_id(&self) -> u64 {
        0
    }
}
