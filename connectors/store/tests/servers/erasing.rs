//! Every server gives the labels by which a tenant is erased.

use kvrelay_store::{Inventory, Tenant};
use pretty_assertions::assert_eq;
use serde_json::json;

use crate::rig::{Cluster, S3, Server, Valkey};
use crate::{CHUNK, block_on, dense, loaded, run, scenario, store};

fn erases(server: impl Server) {
    let url = server.url("kv");
    let serve = |salt: &str| {
        let mut scenario = scenario(dense(), store(json!({"url": url})), &[(1, 2 * CHUNK + 1)]);
        scenario["workload"]["requests"][0]["cache_salt"] = salt.into();
        loaded(&run(scenario))
    };
    assert_eq!([serve("acme"), serve("other")], [0, 0]);
    let inventory = Inventory::open(&url).unwrap();
    block_on(async {
        let objects = inventory.objects().await.unwrap();
        let labelled = objects.iter().zip(inventory.labels(&objects).await.unwrap());
        let acme = labelled
            .filter(|(_, label)| label.as_ref().unwrap().tenant() == Some(Tenant::of_salt("acme")));
        inventory.delete(&Vec::from_iter(acme.map(|(object, _)| object.name))).await.unwrap();
    });
    assert_eq!([serve("acme"), serve("other")], [0, 2 * CHUNK]);
}

#[test]
fn valkey() {
    erases(Valkey::start());
}

#[test]
fn cluster() {
    erases(Cluster::start());
}

#[test]
fn s3() {
    erases(S3::start());
}
