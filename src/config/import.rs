//! The arguments of `weir import`.

#[derive(Clone, Debug, clap::Args)]
pub struct Import {
    /// The Kafka table: name or db.name
    pub kafka_table: String,

    /// Print JSON
    #[arg(long)]
    pub json: bool,

    /// Print only the settings, as a file for a shell, systemd or Compose
    #[arg(long, conflicts_with = "json")]
    pub env: bool,
}
