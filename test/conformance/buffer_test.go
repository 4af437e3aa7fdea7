package conformance

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/testbed"
)

var bufferPromises = []messagePromise{
	{"the caller's own mappings are used in place", ownMappingsAreUsedInPlace},
	{"memory that cannot be pinned is copied", unpinnableMemoryIsCopied},
}

// mapFile returns a read-only mapping of the start of a stream.
func mapFile(tb testing.TB, seed, n, flags int) []byte {
	name := filepath.Join(tb.TempDir(), "data")
	require.NoError(tb, os.WriteFile(name, testbed.Bytes(seed, n), 0o400))
	file, err := os.Open(name)
	require.NoError(tb, err)
	defer file.Close()
	return mapped(tb, int(file.Fd()), n, syscall.PROT_READ, flags)
}

func mapped(tb testing.TB, fd, n, protection, flags int) []byte {
	mem, err := syscall.Mmap(fd, 0, n, protection, flags)
	require.NoError(tb, err)
	tb.Cleanup(func() { assert.NoError(tb, syscall.Munmap(mem)) })
	return mem
}

// moveEveryWay takes source through a message and a window, and then releases both.
func moveEveryWay(r *rig.MessageRig, source, sink conn.Buffer) (client, server conn.ConnStats) {
	a, b := r.Pair()
	require.NoError(r, r.Transfer(a, b, source, sink))
	clear(sink.Bytes())
	w, h := r.Open(a, source, conn.MayGet)
	require.NoError(r, errors.Join(b.GetBuffer(r.Ctx, h, 0, rig.Whole(sink)), b.Flush(r.Ctx), w.Revoke(r.Ctx)))
	require.True(r, bytes.Equal(source.Bytes(), sink.Bytes()))
	require.NoError(r, errors.Join(source.Wait(r.Ctx), source.Release(), sink.Wait(r.Ctx), sink.Release()))
	return a.Stats(), b.Stats()
}

func ownMappingsAreUsedInPlace(r *rig.MessageRig) {
	const n = 600*KiB + 1
	sink := mapped(r, -1, n+100, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_PRIVATE|syscall.MAP_ANON)
	// Linux 6.1 cannot pin a mapping that is both read-only and shared.
	client, server := moveEveryWay(r, r.Client.RegisterReadOnly(mapFile(r, 1, n, syscall.MAP_PRIVATE)), r.Server.Register(sink[100:]))
	require.NoError(r, rig.CheckBytes(sink[100:], 1, n), "the mapping outlasts its Buffer")
	assert.Equal(r, make([]byte, 100), sink[:100])
	if r.Pins {
		assert.Zero(r, client.BytesCopied)
		assert.Contains(r, []int64{0, n}, server.BytesCopied, "only iWARP's READ bounces")
		assert.EqualValues(r, n, server.OneSided.Bytes)
	}
}

func unpinnableMemoryIsCopied(r *rig.MessageRig) {
	const n = 600 * KiB
	client, server := moveEveryWay(r, r.Client.Register(testbed.Bytes(1, n)), r.Alloc(r.Server, 0, n))
	into, _ := moveEveryWay(r, r.Alloc(r.Client, 1, n), r.Server.Register(make([]byte, n)))
	if rig.BuiltWithCgo() {
		assert.Zero(r, client.Direct.Bytes+server.OneSided.Bytes, "from Go's heap")
		assert.Zero(r, into.Direct.Bytes, "into Go's heap")
	}

	// A real device refuses this one, which was not declared read-only.
	moveEveryWay(r, r.Client.Register(mapFile(r, 1, n, syscall.MAP_SHARED)), r.Alloc(r.Server, 0, n))
}
