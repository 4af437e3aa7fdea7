package memory

import (
	"context"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
)

// sparse returns a mapping of the server's that may be larger than the host's memory.
func sparse(r *rig.MessageRig, n int) conn.Buffer {
	mem, err := unix.Mmap(-1, 0, n, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
	require.NoError(r, err)
	b := r.Server.Register(mem)
	r.Cleanup(func() {
		assert.NoError(r, r.Server.Close()) // That revokes its windows.
		assert.NoError(r, b.Wait(context.Background()))
		assert.NoError(r, b.Release())
		assert.NoError(r, unix.Munmap(mem))
	})
	return b
}

func TestSmallBuffersShareMappings(t *testing.T) {
	mappings := func() int {
		maps, err := os.ReadFile("/proc/self/maps")
		require.NoError(t, err)
		return strings.Count(string(maps), "\n")
	}
	p := rig.NewParty(t, nil, conn.Config{Mode: conn.TCPOnly})
	before := mappings()
	buffers := make([]conn.Buffer, 140_000)
	for i := range buffers {
		var err error
		buffers[i], err = p.Alloc(4096)
		require.NoError(t, err)
	}
	for i := 0; i < len(buffers); i += 2 {
		require.NoError(t, buffers[i].Release())
	}
	assert.Less(t, mappings()-before, 200)
	for i := 1; i < len(buffers); i += 2 {
		require.NoError(t, buffers[i].Release())
	}
}
