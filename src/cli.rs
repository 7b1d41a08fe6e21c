//! From the command line to an exit code.

use std::process::ExitCode;

use anyhow::Result;

use crate::commands::{self, Outcome};
use crate::config::{self, Action, BadSetting, Config};
use crate::observe::start_logging;
use crate::run::{self, Ending};
use crate::source::BadOptions;

const FAILURE: u8 = 1;
const BAD_SETTING: u8 = 2;
const BLOCKED: u8 = 3;

/// Runs the `weir` command, with this process's arguments and environment.
pub fn main() -> ExitCode {
    let environment = config::environment();
    let args = match config::parse(&environment) {
        Ok(args) => args,
        Err(error) => {
            eprintln!("error: {error}");
            return BAD_SETTING.into();
        }
    };
    start_logging(&args.log, args.log_format);
    for warning in config::unknown_variables(&environment) {
        tracing::warn!("{warning}");
    }
    let outcome = Config::new(args, &environment)
        .map_err(Into::into)
        .and_then(act);
    outcome.unwrap_or_else(|error| {
        match tracing::enabled!(tracing::Level::ERROR) {
            true => tracing::error!("{error:#}"),
            false => eprintln!("error: {error:#}"),
        }
        let is_a_setting = error.is::<BadSetting>() || error.is::<BadOptions>();
        ExitCode::from(if is_a_setting { BAD_SETTING } else { FAILURE })
    })
}

fn act(config: Config) -> Result<ExitCode> {
    // A task that has died would leave its batch in flight for ever. A restart recovers it.
    let report_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report_panic(panic);
        std::process::exit(FAILURE.into());
    }));
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .enable_all()
        .build()?;
    let outcome = match config.args.action.clone().unwrap_or(Action::Run) {
        Action::Run => run::run(config, runtime.handle()).map(|ending| match ending {
            Ending::Done => ExitCode::SUCCESS,
            Ending::Blocked => BLOCKED.into(),
        }),
        Action::Status { json } => commands::status(&config, json).map(code_of),
        Action::Verify { from } => runtime
            .block_on(commands::verify(&config, &from))
            .map(code_of),
        Action::Check => runtime.block_on(commands::check(&config)).map(code_of),
        Action::Ddl => commands::ddl(&config).map(code_of),
        Action::Redrive => runtime.block_on(commands::redrive(&config)).map(code_of),
    };
    runtime.shutdown_background();
    outcome
}

fn code_of(outcome: Outcome) -> ExitCode {
    match outcome {
        Outcome::Fine => ExitCode::SUCCESS,
        Outcome::Blocked => BLOCKED.into(),
        Outcome::Faulty => FAILURE.into(),
    }
}
