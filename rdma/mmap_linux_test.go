package rdma

import (
	"fmt"
	"os"
	"regexp"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/pages"
)

// flagsAt returns the kernel's flags for the mapping that holds addr.
func flagsAt(t *testing.T, addr uint64) string {
	smaps, err := os.ReadFile("/proc/self/smaps")
	require.NoError(t, err)
	for _, m := range regexp.MustCompile(`(?ms)^([0-9a-f]+)-([0-9a-f]+) .*?^VmFlags:([^\n]*)`).FindAllStringSubmatch(string(smaps), -1) {
		from, _ := strconv.ParseUint(m[1], 16, 64)
		to, _ := strconv.ParseUint(m[2], 16, 64)
		if from <= addr && addr < to {
			return m[3] + " "
		}
	}
	return ""
}

func TestLargeMemoryAsksForHugePagesAndPinsNoMoreForIt(t *testing.T) {
	_, err := os.Stat("/sys/kernel/mm/transparent_hugepage")
	hasHugePages := err == nil
	for _, n := range []int{pages.Size, pages.Huge - pages.Size, pages.Huge, 2*pages.Huge + pages.Size} {
		t.Run(fmt.Sprint(n), func(t *testing.T) {
			onQIB(t, func(r *rig) {
				m, err := r.client.Map(n)
				require.NoError(r, err)
				defer m.Close()
				m.Bytes()[0], m.Bytes()[n-1] = 1, 1
				pin, err := r.mustLone().Pin(m)
				require.NoError(r, err)
				defer pin.Release()
				assert.EqualValues(r, n, r.pinned())
				assert.EqualValues(r, n, r.clientSim.Live().Pinned)

				addr := addressOf(m.Bytes())
				switch {
				case n < pages.Huge:
					assert.NotContains(r, flagsAt(r.T, addr), " hg ")
				case hasHugePages:
					assert.Contains(r, flagsAt(r.T, addr), " hg ")
					fallthrough
				default:
					assert.Zero(r, addr%pages.Huge)
				}
			})
		})
	}
}

func TestClosingMemoryTwiceSparesItsSuccessor(t *testing.T) {
	onQIB(t, func(r *rig) {
		first, err := r.client.Map(pages.Huge)
		require.NoError(r, err)
		first.Close()
		second, err := r.client.Map(pages.Huge)
		require.NoError(r, err)
		defer second.Close()
		first.Close()
		assert.NotEmpty(r, flagsAt(r.T, addressOf(second.Bytes())))
	})
}
