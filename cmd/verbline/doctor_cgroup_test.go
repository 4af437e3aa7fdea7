package main

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/testbed"
)

func TestGuestDoctorNamesTheRDMACgroup(t *testing.T) {
	testbed.Shell(t, `mkdir /tmp/doctor-cgroup; mount -t cgroup2 none /tmp/doctor-cgroup
		echo +rdma >/tmp/doctor-cgroup/cgroup.subtree_control; mkdir /tmp/doctor-cgroup/doctor`)
	defer testbed.Shell(t, "rmdir /tmp/doctor-cgroup/doctor; umount /tmp/doctor-cgroup; rmdir /tmp/doctor-cgroup")
	// Linux 6.12 can crash at a device's removal if a cgroup was removed with limits on it.
	defer testbed.Shell(t, "echo rxe0 hca_handle=max hca_object=max >/tmp/doctor-cgroup/doctor/rdma.max")
	limited := confinement{"sh", "-ec", `echo $$ >/tmp/doctor-cgroup/doctor/cgroup.procs; exec "$0" "$@"`}

	for _, limits := range []string{"hca_handle=1 hca_object=max", "hca_handle=max hca_object=3"} {
		testbed.Shell(t, "echo rxe0 "+limits+" >/tmp/doctor-cgroup/doctor/rdma.max")
		report := runDoctorCommand(t, limited, 1, "--device rxe0")
		for _, f := range report.Findings {
			if f.Cause != "" {
				require.Equal(t, "rdma_cgroup", f.Cause, f.Summary)
				requireRemedies(t, f, "shell", "rdma.max")
			}
		}
	}
}
