//! The `baton` command.

mod bench;
mod client;
mod doctor;
mod flags;
mod logging;
mod plan;
mod ranks;
mod roles;
mod signals;
mod up;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use baton_protocol::Role;
use baton_telemetry::Exporter;
use clap::{ArgMatches, FromArgMatches};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use flags::{Cli, Command, Parsed};
use logging::LogFormat;

/// Threads for links and HTTP in a worker. The rest of its cores are the engine's.
const WORKER_IO_THREADS: usize = 4;

fn main() -> ExitCode {
    if let Some(commit) = option_env!("BUILT_FROM_COMMIT") {
        baton_protocol::COMMIT.get_or_init(|| commit);
    }
    let Parsed { matches, ignored } = flags::parse(std::env::args_os()).unwrap_or_else(|error| error.exit());
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let (supervised, log_format) = (cli.supervised, cli.log_format);
    let log = logging::init(cli.log_level, log_format, matches.subcommand_name().unwrap_or_default());
    if !ignored.is_empty() {
        tracing::info!("these flags change nothing in Baton: {}", ignored.join(", "));
    }
    let Err(error) = run(cli, &matches) else { return ExitCode::SUCCESS };
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        // Whoever was reading our output, such as `head`, has seen enough.
        return ExitCode::SUCCESS;
    }
    if supervised {
        // The supervisor reports it, once however many of its children fail alike.
        drop(writeln!(io::stdout(), "{}{error:#}", up::ERROR_LINE));
    } else if log_format == LogFormat::Json {
        tracing::error!("{error:#}");
    } else {
        // The error is the last line.
        drop(log);
        drop(writeln!(io::stderr(), "{}{error:#}", up::ERROR_LINE));
    }
    ExitCode::FAILURE
}

fn run(Cli { command, supervised, .. }: Cli, matches: &ArgMatches) -> Result<()> {
    raise_file_limit();
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let io_threads = cores.min(WORKER_IO_THREADS);
    let is_role = matches!(command, Command::Router(_) | Command::Prefill(_) | Command::Decode(_) | Command::Encode(_));
    let exporter = matches.subcommand_name().filter(|_| is_role).map(Exporter::start).transpose();
    let _exporter = exporter.map_err(anyhow::Error::from_boxed)?;
    match command {
        Command::Up(flags) => block_on(1, up::run(*flags, matches)),
        Command::Router(flags) => block_on(cores, roles::router(flags, supervised)),
        Command::Prefill(flags) => block_on(io_threads, ranks::run(Role::Prefill, flags, matches, supervised)),
        Command::Decode(flags) => block_on(io_threads, ranks::run(Role::Decode, flags, matches, supervised)),
        Command::Encode(flags) => block_on(io_threads, ranks::run(Role::Encode, flags, matches, supervised)),
        Command::Chat(flags) => client::chat(flags),
        Command::Status(flags) => client::status(flags),
        Command::Scale(flags) => block_on(1, client::scale(flags)),
        Command::Role(flags) => block_on(1, client::role(flags)),
        Command::Drain(flags) => block_on(1, client::drain(flags)),
        Command::Update(flags) => block_on(1, client::update(flags)),
        Command::Sleep(flags) => block_on(1, client::sleep(flags)),
        Command::Wake(flags) => block_on(1, client::wake(flags)),
        Command::Cache(command) => block_on(1, client::cache(command, matches)),
        Command::Doctor(flags) => block_on(io_threads, doctor::run(flags)),
        Command::Download(flags) => {
            let checkpoint = flags.open()?;
            checkpoint.weights(baton_checkpoint::LoadFormat::Auto)?;
            Ok(writeln!(io::stdout(), "{}", checkpoint.folder().display())?)
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut flags::command(), "baton", &mut script);
            Ok(io::stdout().write_all(&script)?)
        }
        Command::Plan(flags) => plan::run(&flags),
        Command::Bench(bench) => bench::run(bench),
    }
}

/// Each HTTP stream is an open file, and the usual soft limit is 1,024.
fn raise_file_limit() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).ok();
}

fn block_on(threads: usize, work: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
    let result = runtime.block_on(work);
    // A download or a model load cannot be interrupted, and must not hold up the exit.
    runtime.shutdown_background();
    result
}
