//! Keeps idle connections to other executors, for reuse within `client_ttl`.
//!
//! Ballista's own pool is private, and an executor with another engine gets none. Each block of a
//! shuffle would then open a connection, and a large job would use up the machine's ports.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use ballista_core::client::BallistaClient;
use ballista_core::client_pool::{BallistaClientPool, PooledClient};
use ballista_core::error::Result;
use ballista_core::extension::BallistaConfigGrpcEndpoint;
use ballista_core::utils::GrpcClientConfig;

use crate::mutex::lock;

pub(crate) struct Connections {
    time_to_live: Duration,
    /// The one that was used last is at the end.
    idle: Arc<Mutex<Vec<Idle>>>,
}

struct Idle {
    peer: (String, u16, GrpcClientConfig),
    client: BallistaClient,
    since: Instant,
}

impl Connections {
    pub(crate) fn new(time_to_live: Duration) -> Self {
        Self { time_to_live, idle: Arc::default() }
    }
}

#[async_trait]
impl BallistaClientPool for Connections {
    async fn acquire(
        &self,
        host: &str,
        port: u16,
        config: &GrpcClientConfig,
        customize_endpoint: Option<Arc<BallistaConfigGrpcEndpoint>>,
    ) -> Result<PooledClient> {
        self.evict_idle().await;
        let peer = (host.to_owned(), port, config.clone());
        let kept = {
            let mut idle = lock(&self.idle);
            idle.iter().rposition(|it| it.peer == peer).map(|at| idle.remove(at))
        };
        let client = match kept {
            Some(idle) => idle.client,
            None => {
                BallistaClient::try_new(
                    host,
                    port,
                    config.max_message_size,
                    config.use_tls,
                    customize_endpoint,
                    config.io_retries_times,
                    config.io_retry_wait_time_ms,
                    config.initial_connection_window_size,
                    config.initial_stream_window_size,
                )
                .await?
            }
        };
        let (idle, is_kept) = (Arc::clone(&self.idle), !self.time_to_live.is_zero());
        let give_back = move |client| {
            lock(&idle).extend(is_kept.then(|| Idle { peer, client, since: Instant::now() }));
        };
        Ok(PooledClient::new(client, Box::new(give_back)))
    }

    async fn evict_idle(&self) {
        lock(&self.idle).retain(|idle| idle.since.elapsed() < self.time_to_live);
    }
}

impl std::fmt::Debug for Connections {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Connections").field("idle", &lock(&self.idle).len()).finish_non_exhaustive()
    }
}
