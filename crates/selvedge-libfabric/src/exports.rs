// Every symbol of libfabric 2.6 and of the release after it, by version. `@@` marks the one that new programs
// link against: that of 2.6, so that they load on stock too.
exports! {
    "FABRIC_1.0" {
        fi_getinfo "@" entry::fi_getinfo::<0>;
        fi_freeinfo "@" entry::fi_freeinfo::<0>;
        fi_dupinfo "@" entry::fi_dupinfo::<0>;
        fi_fabric "@" entry::fi_fabric::<0>;
        fi_version "@@" entry::fi_version;
        fi_strerror "@@" entry::fi_strerror;
        fi_tostr "@@" entry::fi_tostr;
        fi_log_enabled "@@" entry::fi_log_enabled;
        fi_log "@@" entry::fi_log;
        fi_param_define "@@" entry::fi_param_define;
        fi_param_get "@@" entry::fi_param_get;
        fi_getparams "@@" entry::fi_getparams;
        fi_freeparams "@@" entry::fi_freeparams;
    }
    "FABRIC_1.1" {
        fi_getinfo "@" entry::fi_getinfo::<1>;
        fi_freeinfo "@" entry::fi_freeinfo::<1>;
        fi_dupinfo "@" entry::fi_dupinfo::<1>;
        fi_fabric "@@" entry::fi_fabric::<1>;
    }
    "FABRIC_1.2" {
        fi_getinfo "@" entry::fi_getinfo::<2>;
        fi_freeinfo "@" entry::fi_freeinfo::<2>;
        fi_dupinfo "@" entry::fi_dupinfo::<2>;
    }
    "FABRIC_1.3" {
        fi_getinfo "@" entry::fi_getinfo::<3>;
        fi_freeinfo "@" entry::fi_freeinfo::<3>;
        fi_dupinfo "@" entry::fi_dupinfo::<3>;
    }
    "FABRIC_1.4" {
        fi_tostr_r "@@" entry::fi_tostr_r;
    }
    "FABRIC_1.5" {
        fi_open "@@" entry::fi_open;
    }
    "FABRIC_1.6" {
        fi_log_ready "@@" entry::fi_log_ready;
    }
    "FABRIC_1.7" {
        fi_getinfo "@" entry::fi_getinfo::<7>;
        fi_freeinfo "@" entry::fi_freeinfo::<7>;
        fi_dupinfo "@" entry::fi_dupinfo::<7>;
    }
    "FABRIC_1.8" {
        fi_getinfo "@" entry::fi_getinfo::<8>;
        fi_freeinfo "@" entry::fi_freeinfo::<8>;
        fi_dupinfo "@" entry::fi_dupinfo::<8>;
        fi_fabric2 "@@" entry::fi_fabric2;
    }
    "FABRIC_1.9" {
        fi_getinfo "@@" entry::fi_getinfo::<9>;
        fi_freeinfo "@@" entry::fi_freeinfo::<9>;
        fi_dupinfo "@@" entry::fi_dupinfo::<9>;
    }
    "FABRIC_1.10" {
        fi_getinfo "@" entry::fi_getinfo::<10>;
        fi_freeinfo "@" entry::fi_freeinfo::<10>;
        fi_dupinfo "@" entry::fi_dupinfo::<10>;
    }
    "SELVEDGE_1" {
        selvedge_getinfo_reasons "@@" entry::selvedge_getinfo_reasons;
        selvedge_has_provider "@@" entry::selvedge_has_provider;
    }
}
