//! What a backend does to the server's keys: its own, and those of others.

use std::collections::BTreeMap;

use kvrelay_store::{BlockStore, ObjectName, Read, Write};
use pretty_assertions::assert_eq;

use crate::block_on;
use crate::rig::{Cluster, S3, Server, Valkey};

/// They all start with the byte 0xab.
fn name(number: u16) -> ObjectName {
    let mut bytes = [0xab; 32];
    bytes[1..3].copy_from_slice(&number.to_be_bytes());
    ObjectName::from_bytes(bytes)
}

async fn sizes(store: &dyn BlockStore) -> BTreeMap<ObjectName, u64> {
    let (mut sizes, mut page) = (BTreeMap::new(), None);
    loop {
        let listing = store.list(page.as_deref()).await.unwrap();
        sizes.extend(listing.objects.iter().map(|object| (object.name, object.size)));
        page = listing.next;
        if page.is_none() {
            return sizes;
        }
    }
}

/// Writes more objects than a page holds, lists them and deletes them, beside a store whose prefix
/// extends ours.
fn lists_and_deletes_its_own(server: &impl Server, count: u16) {
    let [ours, theirs] =
        ["ours", "ours/ab"].map(|prefix| kvrelay_store::open(&server.url(prefix)).unwrap());
    block_on(async {
        theirs
            .put(vec![Write::new(name(1), vec![9; 9]), Write::new(name(u16::MAX), vec![9; 9])])
            .await
            .unwrap();
        let objects: Vec<_> =
            (1..=count).map(|n| Write::new(name(n), vec![1; usize::from(n % 5)])).collect();
        let expected = objects.iter().map(|write| (write.name, write.bytes.len() as u64)).collect();
        ours.put(objects).await.unwrap();
        let listed = sizes(&*ours).await;
        assert!(listed == expected, "{} objects of {count} are listed", listed.len());

        ours.delete(&listed.into_keys().collect::<Vec<_>>()).await.unwrap();
        assert_eq!(sizes(&*ours).await, BTreeMap::new());
        assert_eq!(theirs.get(&[Read::new(name(1), 0..99)]).await.unwrap(), [Some(vec![9; 9])]);
        assert!(ours.list(Some("no page")).await.is_err());
    });
}

#[test]
fn valkey() {
    let (server, name) = (Valkey::start(), name(0));
    let strangers = [
        "ours:".into(),
        format!("{name}"),
        format!("ours:{name}0"),
        format!("ours:AB{}", &name.to_string()[2..]),
    ];
    strangers.iter().for_each(|key| server.ask(&format!("SET {key} theirs")));
    server.ask::<()>(&format!("RPUSH ours:{name} theirs"));
    lists_and_deletes_its_own(&server, 2500);
    assert_eq!(server.ask::<Vec<String>>(&format!("MGET {}", strangers.join(" "))), ["theirs"; 4]);
    assert_eq!(server.ask::<u64>("DBSIZE"), 4 + 1 + 2);
}

#[test]
fn cluster() {
    let cluster = Cluster::start();
    lists_and_deletes_its_own(&cluster, 4000);
    assert_eq!(cluster.nodes.iter().map(|node| node.ask::<u64>("DBSIZE")).sum::<u64>(), 2);
}

#[test]
fn s3() {
    let (server, name) = (S3::start(), name(0));
    let strangers = [
        format!("ab/{name}.kv"),
        format!("ours/ab/{name}"),
        format!("ours/cd/{name}.kv"),
        "ours/ab/about.kv".into(),
    ];
    strangers.iter().for_each(|key| server.plant(key, "theirs"));
    lists_and_deletes_its_own(&server, 1010);
    assert!(strangers.iter().all(|key| server.bytes_of(key) == b"theirs"));
}

#[test]
fn an_object_expires_unless_it_is_read() {
    let server = Valkey::start();
    let open = |options: &str| kvrelay_store::open(&(server.url("kv") + options)).unwrap();
    let ttl = |number| server.ask::<i64>(&format!("TTL kv:{}", name(number)));
    block_on(async {
        let (expiring, reads) = (open("&ttl_s=1000"), [Read::new(name(1), 0..9)]);
        open("").put(vec![Write::new(name(0), vec![1])]).await.unwrap();
        expiring.put(vec![Write::new(name(1), vec![1])]).await.unwrap();
        assert!(ttl(0) == -1 && (900..=1000).contains(&ttl(1)));

        server.ask::<()>(&format!("EXPIRE kv:{} 100", name(1)));
        let tool = kvrelay_store::Inventory::open(&(server.url("kv") + "&ttl_s=1000")).unwrap();
        assert_eq!(tool.labels(&tool.objects().await.unwrap()).await.unwrap(), [None, None]);
        assert!(ttl(1) <= 100);
        assert_eq!(expiring.get(&reads).await.unwrap(), [Some(vec![1])]);
        assert!(ttl(1) > 900);
        server.ask::<()>(&format!("PEXPIREAT kv:{} 1", name(1)));
        assert_eq!(expiring.get(&reads).await.unwrap(), [None]);
    });
}
