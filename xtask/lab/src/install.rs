//! Installs and caches dependencies from Maven Central, Debian and conda-forge.

use std::{
    fs::{self, File},
    hash::{DefaultHasher, Hash, Hasher},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::process::{is_root, run};

/// Returns the cache directory for `name` and `cache_key`. Calls `install` on it first if it is not complete.
pub fn install_cached(name: &str, cache_key: impl Hash, install: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    cache_key.hash(&mut hasher);
    let directory =
        crate::get_lab_directory()?.join("installed").join(format!("{name}-{:08x}", hasher.finish() as u32));
    fs::create_dir_all(&directory)?;
    let lock = File::create(directory.with_added_extension("lock"))?;
    lock.lock()?;
    if !directory.join(".complete").exists() {
        eprintln!("installing {name}");
        fs::remove_dir_all(&directory)?;
        // A caller that has yet to take the lock may have created the directory again.
        fs::create_dir_all(&directory)?;
        install(&directory).with_context(|| format!("cannot install {name}"))?;
        File::create(directory.join(".complete"))?;
    }
    Ok(directory)
}

pub fn find_program(program: &str) -> Option<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH")?)
        .map(|directory| directory.join(program))
        .find(|path| path.is_file())
}

/// Returns a command that runs its arguments as root.
pub fn build_root_command() -> Command {
    Command::new(if is_root() { "env" } else { "sudo" })
}

fn run_apt(arguments: &[&str]) -> Result<()> {
    let lock = File::create(crate::get_lab_directory()?.join("apt.lock"))?;
    lock.lock()?;
    let run_apt_get = |arguments: &[&str]| {
        run(build_root_command()
            .args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-y", "--no-install-recommends"])
            .args(arguments))
    };
    static UPDATED: std::sync::Once = std::sync::Once::new();
    // The update fails if any source is unreachable, even one that the packages do not come from.
    UPDATED.call_once(|| drop(run_apt_get(&["update"])));
    run_apt_get(arguments).map(drop)
}

pub fn install_packages(names: &[&str]) -> Result<()> {
    eprintln!("installing {}", names.join(" "));
    run_apt(&[&["install"], names].concat())
}

/// Returns the path of the program `name`. Installs the Debian `packages` first if it is not on `PATH`.
pub fn install_program(name: &str, packages: &[&str]) -> Result<PathBuf> {
    if find_program(name).is_none() {
        self::install_packages(packages)?;
    }
    find_program(name).with_context(|| format!("{name} is not on PATH"))
}

/// Unpacks a Debian server package. Only its dependencies are installed, so no system service is started.
pub fn install_debian_server(package: &str) -> Result<PathBuf> {
    unpack(package, true)
}

/// Unpacks a Debian package without installing its dependencies.
pub fn unpack_debian_package(package: &str) -> Result<PathBuf> {
    unpack(package, false)
}

fn unpack(package: &str, with_dependencies: bool) -> Result<PathBuf> {
    install_cached(package, (), |directory| {
        run_apt(&["check"])?;
        run(Command::new("apt-get").args(["download", package]).current_dir(directory))?;
        let archive = fs::read_dir(directory)?.next().context("apt-get downloaded nothing")??.path();
        if with_dependencies {
            run_apt(&["satisfy", run(Command::new("dpkg-deb").arg("--field").arg(&archive).arg("Depends"))?.trim()])?;
        }
        run(Command::new("dpkg-deb").arg("--extract").arg(&archive).arg(directory))?;
        Ok(fs::remove_file(archive)?)
    })
}

/// Returns the package that the metapackage `name` depends on, such as `postgresql-15` for `postgresql`.
pub fn resolve_debian_metapackage(name: &str) -> Result<String> {
    let directory = install_cached(&format!("{name}-default"), (), |directory| {
        run_apt(&["check"])?;
        let depends = run(Command::new("apt-cache").args(["depends", "--important", name]))?;
        Ok(fs::write(
            directory.join("name"),
            depends.split_whitespace().last().with_context(|| format!("metapackage {name} has no dependency"))?,
        )?)
    });
    Ok(fs::read_to_string(directory?.join("name"))?)
}

/// Installs space-separated conda-forge packages, such as `rabbitmq-server=4.2.5`, and returns their prefix.
pub fn install_conda(package: &str) -> Result<PathBuf> {
    let directory = install_cached(&package.replace(['=', ' '], "-"), (), |directory| {
        let micromamba =
            find_program("micromamba").context("micromamba is not on PATH; install it to run this task")?;
        run(Command::new(micromamba)
            .args(["create", "-y", "-c", "conda-forge"])
            .args(package.split(' '))
            .arg("-p")
            .arg(directory.join("env")))
        .map(drop)
    });
    Ok(directory?.join("env"))
}

/// Downloads `artifacts` (`group:artifact:version`) with their dependencies, and returns the class path.
pub fn install_maven(name: &str, artifacts: &[String]) -> Result<String> {
    find_program("javac").context("javac is not on PATH; install JDK 25")?;
    let directory = install_cached(name, artifacts, |directory| {
        let element = |coordinates: &str| {
            let parts = ["groupId", "artifactId", "version"].into_iter().zip(coordinates.split(':'));
            String::from_iter(parts.map(|(tag, value)| format!("<{tag}>{value}</{tag}>")))
        };
        let dependencies = String::from_iter(
            artifacts.iter().map(|artifact| format!("<dependency>{}</dependency>", element(artifact))),
        );
        let pom = format!(
            "<project><modelVersion>4.0.0</modelVersion>{}<dependencies>{dependencies}</dependencies></project>",
            element("lab:lab:1")
        );
        fs::write(directory.join("pom.xml"), pom)?;
        let goal = ["-q", "-B", "dependency:copy-dependencies", "-DoutputDirectory=jars", "-DincludeScope=runtime"];
        run(Command::new(install_program("mvn", &["maven"])?).args(goal).current_dir(directory)).map(drop)
    });
    Ok(format!("{}/jars/*", directory?.display()))
}
