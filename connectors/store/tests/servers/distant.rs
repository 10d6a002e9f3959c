//! S3 behind a proxy: many requests in flight, large objects, and `SlowDown`.

use std::sync::atomic::Ordering::Relaxed;

use pretty_assertions::assert_eq;
use serde_json::json;

use crate::rig::{Proxy, S3, Server};
use crate::{CHUNK, dense, loaded, run, run_with, scenario, store};

fn behind_a_proxy(server: &S3) -> (Proxy, String) {
    let port = server.endpoint.rsplit(':').next().unwrap();
    let proxy = Proxy::to(port.parse().unwrap());
    let url =
        server.url("kv").replace(&server.endpoint, &format!("http://127.0.0.1:{}", proxy.port));
    (proxy, url)
}

#[test]
fn large_objects_are_written_and_read_over_dozens_of_connections() {
    let server = S3::start();
    // 16 MiB a chunk.
    let model = json!({"name": "wide", "layers": [{"kind": "attention", "kv_heads": 8, "head_dim": 128, "count": 16}]});
    for (hit, least) in [(0, 12), (3 * CHUNK, 36)] {
        let (proxy, url) = behind_a_proxy(&server);
        proxy.link.delay_ms.store(300, Relaxed);
        let report = run(scenario(
            model.clone(),
            store(json!({"url": url, "io_timeout_s": 60})),
            &[(1, 3 * CHUNK + 1)],
        ));
        assert_eq!((loaded(&report), report.counter("jobs_failed")), (hit, 0));
        let connections = proxy.link.most_connections.load(Relaxed);
        assert!(connections >= least, "{connections}");
    }
}

#[test]
fn a_slow_down_costs_no_save_and_no_hit() {
    let server = S3::start();
    let (proxy, url) = behind_a_proxy(&server);
    let keys = json!({"url": url, "io_timeout_s": 60});
    // The client library by itself gives up after three tries.
    let slow_down = |_| proxy.link.slow_downs.store(10, Relaxed);
    let report = run_with(scenario(dense(), store(keys), &[(1, CHUNK + 1); 2]), slow_down);
    assert_eq!((loaded(&report), report.counter("store_errors")), (CHUNK, 0));
    assert!(report.seconds > 0.2, "{report:#?}");
}
