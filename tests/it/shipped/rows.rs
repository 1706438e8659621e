//! The programs, and the load that each is put under.

/// Each script runs in the container's root and network, as `nobody`.
pub struct Row {
    pub title: &'static str,
    /// Runs in the container.
    pub program: &'static str,
    /// What the program prints once it has started.
    pub ready: &'static str,
    /// The client, which runs outside the container and so is not recorded.
    pub client: Option<Client>,
}

pub struct Client {
    pub script: &'static str,
    /// What it prints once the load is on.
    pub ready: &'static str,
}

/// It serves its welcome page with gzip, which Debian's configuration turns on.
const NGINX: &str = "
mkdir /tmp/nginx; cd /tmp/nginx
cat > conf <<END
daemon off; pid pid; error_log stderr notice; events {}
http {
    sendfile on; gzip on; access_log /dev/null;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    server { listen 127.0.0.1:8080; root /usr/share/nginx/html; }
}
END
exec nginx -p /tmp/nginx -c conf";

const WRK: &str = "
load() { wrk -t 1 -c 8 -d $1 -H 'Accept-Encoding: gzip' http://127.0.0.1:8080/; }
load 1; load 300";

const REDIS_BENCHMARK: &str =
    "exec redis-benchmark -l -c 8 -P 16 -n 5000 -r 10000 -t set,get,lpush,lpop,sadd,hset,zadd";

const POSTGRES: &str = "
initdb --no-sync --no-locale -U nobody -D /tmp/postgres
exec postgres -D /tmp/postgres -h '' -k /tmp -c fsync=off -c dynamic_shared_memory_type=sysv";

const PGBENCH: &str = "pgbench -h /tmp -i postgres; exec pgbench -h /tmp -c 2 -T 300 -P 1 postgres";

const PYTHON: &str = r#"exec python3.11 -B -c '
import collections, json, re
text = open("/usr/share/common-licenses/GPL-3").read()
print("started", flush=True)
while True:
    counts = collections.Counter(word.lower() for word in re.findall(r"\w+", text))
    rows = [{"word": word, "count": count} for word, count in sorted(counts.items())]
    json.loads(json.dumps(rows))
'"#;

const GOJQ: &str = r#"exec gojq -n '
"started",
(range(1e12) | [range(200) | {id: ., name: "item \(.)"}] | sort_by(.name) | tojson | fromjson | empty)
'"#;

pub const ROWS: [Row; 5] = [
    Row {
        title: "nginx",
        program: NGINX,
        ready: "start worker process ",
        client: Some(Client {
            script: WRK,
            ready: "Requests/sec",
        }),
    },
    Row {
        title: "redis",
        program: "exec redis-server --bind 127.0.0.1 --save ''",
        ready: "Ready to accept",
        client: Some(Client {
            script: REDIS_BENCHMARK,
            ready: "requests per second",
        }),
    },
    Row {
        title: "PostgreSQL",
        program: POSTGRES,
        ready: "ready to accept",
        client: Some(Client {
            script: PGBENCH,
            ready: "progress:",
        }),
    },
    Row {
        title: "Python",
        program: PYTHON,
        ready: "started",
        client: None,
    },
    Row {
        title: "gojq (Go)",
        program: GOJQ,
        ready: "started",
        client: None,
    },
];
