//! The whole `tensorjack` command, with this backend beside the CPU's.

use minimal_backend as _;

fn main() -> std::process::ExitCode {
    tensorjack_cli::main()
}
