# Wraps the files that packaging/package has built and staged, and takes its macros from there.

%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none
%global _binary_payload w6.xzdio
%global _buildhost sjoule
%global _rpmfilename %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm
%global use_source_date_epoch_as_buildtime 1
%global clamp_mtime_to_source_date_epoch 1

Name: sjoule
Version: %{sjoule_version}
Release: 1
Summary: %{sjoule_summary}
License: MIT OR Apache-2.0
# The plugin is no library for other packages to link.
AutoProv: no

%description
%(cat "%{packaging}/description")

%install
cp -a "%{staged}/." "%{buildroot}"

%post
%(cat "%{packaging}/after-upgrade")

%preun
%(cat "%{packaging}/before-removal")

%files
%defattr(-, root, root)
/usr/bin/sjoule
/usr/lib64/slurm/acct_gather_energy_sjoule.so
/usr/lib/systemd/system/*
/usr/share/bash-completion/completions/sjoule
/usr/share/fish/vendor_completions.d/sjoule.fish
/usr/share/zsh/site-functions/_sjoule
/usr/share/sjoule
%doc /usr/share/man/man1/*
%dir /usr/share/doc/sjoule
%doc /usr/share/doc/sjoule/README.md
%doc /usr/share/doc/sjoule/docs
%license /usr/share/doc/sjoule/LICENSE-*
