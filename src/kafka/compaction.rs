//! Finds out whether a topic is compacted, so that records may be missing from its middle.

use anyhow::{Context, Result};
use rdkafka::admin::{AdminClient, AdminOptions, ResourceSpecifier};

use super::disconnect::DisconnectRetry;
use super::{Kafka, REQUEST_TIMEOUT};

pub async fn is_compacted(kafka: &Kafka, topic: &str) -> Result<bool> {
    let admin: AdminClient<_> = (kafka.config(&[]))
        .create_with_context(kafka.logging(false))
        // The error may repeat a secret.
        .ok()
        .context("the Kafka options do not suit an admin client")?;
    let admin = kafka.auth.registry.register(admin);
    let options = AdminOptions::new().request_timeout(Some(REQUEST_TIMEOUT));
    let topic = [ResourceSpecifier::Topic(topic)];
    let describe = || async { Ok(admin.describe_configs(&topic, &options).await?) };
    let mut retry = DisconnectRetry::new();
    let mut described = describe().await;
    while retry.is_due(&described) {
        described = describe().await;
    }
    let settings = described?.pop().context("Kafka's answer is empty")??;
    let policy = settings
        .get("cleanup.policy")
        .and_then(|it| it.value.as_ref());
    Ok(policy
        .context("Kafka does not show it to this user")?
        .contains("compact"))
}
