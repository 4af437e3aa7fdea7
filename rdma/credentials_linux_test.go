package rdma

import (
	"os"
	"os/exec"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/testbed"
)

// After the change, rdma_connect blocks on another thread than its caller's. The change
// lasts, so it is made in a child.
func TestGuestBlockedDialStillEndsAfterAChangeOfGroups(t *testing.T) {
	testbed.Guest(t)
	const childEnv = "VERBLINE_TEST_CHANGE_GROUPS"
	if os.Getenv(childEnv) == "" {
		child := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), childEnv+"=1", "VERBLINE_TEST_DEVICES=siw0")
		output, err := child.CombinedOutput()
		require.NoError(t, err, "%s", output)
		return
	}
	require.NoError(t, System().Usable(Selector{}))
	System().Trim()
	require.NoError(t, syscall.Setgroups([]int{1}))
	TestGuestDialIntoAFirewallEndsWithItsContext(t)
}
