//! `weir completions`.

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;

use super::Exit;
use super::output::print;
use crate::config::Args;

pub fn completions(shell: Shell) -> Result<Exit> {
    let mut command = Args::command().mut_args(|arg| arg.global(true));
    // The generator panics if it cannot write, as when its reader has gone.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "weir", &mut script);
    print(String::from_utf8_lossy(&script).trim_end())?;
    Ok(Exit::Success)
}
