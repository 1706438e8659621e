//! Which pod a container of podman is in. Only podman's database has the names of pods.
//!
//! The database is Bolt or, from podman 4.8, SQLite. Both keep each record as plain bytes that start with its ID, and
//! neither a container's pod nor a pod's name ever changes. So a search for the ID gives the right answer even from a
//! page that is out of date, and we take no lock that podman would wait for.

use memchr::memmem;

/// Where the database is in podman's storage.
pub(super) const DATABASES: [&str; 2] = ["db.sql", "libpod/bolt_state.db"];

const ID_LENGTH: usize = 64;
/// Names are searched for no further than this.
const LONGEST_NAME: usize = 1024;

/// The pod of the container with this ID, as `NAMESPACE/NAME`. podman has no namespaces, but each `user` has pods of
/// their own.
pub(super) fn pod_of(database: &[u8], container: &str, user: u32) -> Option<String> {
    if !is_id(container.as_bytes()) {
        return None;
    }
    let pod = pod_id_in_row(database, container).or_else(|| pod_id_in_json(database, container))?;
    let name = pod_name(database, pod)?;
    Some(match user {
        0 => format!("podman/{name}"),
        _ => format!("podman-{user}/{name}"),
    })
}

/// SQLite's row is the ID, the name, the pod's ID and then JSON, which is too long to be in one piece.
fn pod_id_in_row<'a>(database: &'a [u8], container: &str) -> Option<&'a str> {
    for start in memmem::find_iter(database, container) {
        let (name_and_pod, rest) = split_name(&database[start + container.len()..]);
        if rest.starts_with(br#"{"spec":"#)
            && let Some((name, pod)) = name_and_pod.split_last_chunk::<ID_LENGTH>()
            && !name.is_empty()
            && is_id(pod)
        {
            return str::from_utf8(pod).ok();
        }
    }
    None
}

/// Bolt's value is JSON in one piece.
fn pod_id_in_json<'a>(database: &'a [u8], container: &str) -> Option<&'a str> {
    let key = format!(r#"}},"id":"{container}","name":""#);
    for start in memmem::find_iter(database, &key) {
        let (_, rest) = split_name(&database[start + key.len()..]);
        if let Some(rest) = rest.strip_prefix(br#"","pod":""#)
            && let (pod, _) = split_name(rest)
            && is_id(pod)
        {
            return str::from_utf8(pod).ok();
        }
    }
    None
}

/// In both databases a pod's JSON starts with its ID and its name.
fn pod_name<'a>(database: &'a [u8], pod: &str) -> Option<&'a str> {
    let key = format!(r#"{{"id":"{pod}","name":""#);
    for start in memmem::find_iter(database, &key) {
        let (name, rest) = split_name(&database[start + key.len()..]);
        if !name.is_empty() && rest.starts_with(b"\"") {
            return str::from_utf8(name).ok();
        }
    }
    None
}

/// Splits after the characters that podman allows in a name.
fn split_name(bytes: &[u8]) -> (&[u8], &[u8]) {
    let length = bytes
        .iter()
        .take(LONGEST_NAME)
        .take_while(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(byte))
        .count();
    bytes.split_at(length)
}

fn is_id(bytes: &[u8]) -> bool {
    bytes.len() == ID_LENGTH && bytes.iter().all(u8::is_ascii_hexdigit)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What podman 4.3 and 5.8 write for the container `cart` in the pod `Shop`, and for `lone` in none.
    const BOLT: &str = concat!(
        "\0CART\0config",
        r#"{"spec":{"linux":{}},"id":"CART","name":"cart","pod":"POD","namespace":""}"#,
        r#"{"spec":{"linux":{}},"id":"LONE","name":"lone","lockID":2}"#,
        r#"config{"id":"POD","name":"Shop","labels":{}}"#,
    );
    const SQLITE: &str = concat!(
        "\0CART\0",
        r#",CARTcartPOD{"spec":{"ociVersion":"#,
        r#",LONElone{"spec":{"ociVersion":"#,
        r#"VPODShop{"id":"POD","name":"Shop","labels":{}}"#,
    );

    #[test]
    fn a_container_s_pod_is_found_in_either_database() {
        let cart = "3f".repeat(32);
        let lone = "a1".repeat(32);
        for template in [BOLT, SQLITE] {
            let text = template
                .replace("CART", &cart)
                .replace("LONE", &lone)
                .replace("POD", &"9c".repeat(32));
            let database = text.as_bytes();
            assert_eq!(pod_of(database, &cart, 0).unwrap(), "podman/Shop");
            assert_eq!(pod_of(database, &cart, 1000).unwrap(), "podman-1000/Shop");
            assert_eq!(pod_of(database, &lone, 0), None);
            let cut_in_the_name = text.rfind("op\"").unwrap();
            assert_eq!(pod_of(&database[..cut_in_the_name], &cart, 0), None);
        }
    }
}
