package memory

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
	"github.com/verbline/verbline/internal/wire"
)

// untouched returns zeros that take no memory until they are used.
func untouched(r *rig.MessageRig, p *rig.Party, n int) conn.Buffer {
	b, err := p.Alloc(n)
	require.NoError(r, err)
	r.Cleanup(func() { assert.NoError(r, b.Release()) })
	return b
}

// putAndGet writes 16 KiB at an offset of the window, and reads it back. The device must do both.
func putAndGet(ctx context.Context, c *conn.MessageConn, h conn.Handle, offset int) error {
	const n = 16 * KiB
	before, back := c.Stats().OneSided.Bytes, make([]byte, n)
	if err := errors.Join(c.Put(ctx, h, offset, testbed.Bytes(offset, n)), c.Flush(ctx), c.Get(ctx, h, offset, back)); err != nil {
		return err
	}
	if moved := c.Stats().OneSided.Bytes - before; moved != 2*n {
		return fmt.Errorf("the device moved %d bytes of %d", moved, 2*n)
	}
	return rig.CheckBytes(back, offset, n)
}

// shareAmong exposes one mapping to several clients, and returns how many times it is pinned.
func shareAmong(r *rig.MessageRig, clients, size int, pin bool) int64 {
	store := untouched(r, r.Server, size)
	before := r.Server.Stats().Pinned
	if pin {
		require.NoError(r, r.Server.Pin(r.Ctx, store))
	}
	var windows []*conn.Window
	var uses []func() error
	for i := range clients {
		client, server := r.Pair()
		w, h := r.Open(server, store, conn.MayGet|conn.MayPut)
		require.True(r, w.OnDevice(), "client %d", i)
		windows, uses = append(windows, w), append(uses, func() error { return putAndGet(r.Ctx, client, h, i*size/clients) })
	}
	times := (r.Server.Stats().Pinned - before + int64(size/2)) / int64(size)

	// Each client keeps its access when those before it have lost theirs.
	for i, w := range windows {
		require.NoError(r, errors.Join(uses[i](), w.Revoke(r.Ctx)))
		require.NoError(r, rig.CheckBytes(store.Bytes()[i*size/clients:][:16*KiB], i*size/clients, 16*KiB))
	}
	return times
}

// unboundedWindows is a device that, like rxe, does not check the bounds of a memory window.
func unboundedWindows() simdev.Profile {
	return rig.Altered(simdev.MLX5(), func(p *simdev.Profile) { p.IgnoresBounds = true })
}

func TestOneMappingIsPinnedOnceForAllClients(t *testing.T) {
	for name, c := range map[string]struct {
		profile simdev.Profile
		cfg     conn.Config
		size    int
		pin     bool
		times   int64
	}{
		"on demand":                  {simdev.MLX5(), conn.Config{}, 64 * MiB, false, 1},
		"pinned":                     {simdev.MLX5(), conn.Config{}, 64 * MiB, true, 1},
		"pinned beyond the budget":   {simdev.MLX5(), conn.Config{}, 512 * MiB, true, 1},
		"within MaxPinned":           {simdev.MLX5(), conn.Config{MaxPinned: 512 * MiB}, 256 * MiB, false, 1},
		"windows without bounds":     {unboundedWindows(), conn.Config{}, 64 * MiB, false, 1},
		"no windows, with ShareKeys": {simdev.CXGB4(), conn.Config{ShareKeys: true}, 64 * MiB, false, 1},
		"no windows":                 {simdev.CXGB4(), conn.Config{}, 16 * MiB, false, 8},
		"no windows, pinned":         {simdev.CXGB4(), conn.Config{}, 64 * MiB, true, 1 + 8},
	} {
		t.Run(name, func(t *testing.T) {
			rig.InBubble(t, c.profile, c.cfg, func(b *rig.Bubble) {
				assert.Equal(b, c.times, shareAmong(b.Messages(), 8, c.size, c.pin))
			})
		})
	}
}

func TestDeviceOneMappingIsPinnedOnceForAllClients(t *testing.T) {
	testbed.EachDevice(t, func(t *testing.T, device string) {
		r := rig.NewMessageRig(rig.OnDevice(t, device, conn.Config{Mode: conn.RequireRDMA, ShareKeys: true, MaxPinned: 192 * MiB}), true)
		assert.EqualValues(t, 1, shareAmong(r, 8, 64*MiB, false))
	})
}

// The kernel maps only the pages that the clients touch.
func TestHundredClientsShare64GiB(t *testing.T) {
	const clients, size = 100, 64 << 30
	rig.InBubble(t, simdev.MLX5(), rig.Strict, func(b *rig.Bubble) {
		r := b.Messages()
		store := sparse(r, size)
		require.NoError(b, b.Server.Pin(r.Ctx, store))
		for i := range clients {
			client, server := r.Pair()
			before := b.Server.Sim.Count("Register")
			slice := store.Slice(i*(size/clients), (i+1)*(size/clients))
			_, h := r.Open(server, slice, conn.MayGet|conn.MayPut)
			require.NoError(b, errors.Join(putAndGet(r.Ctx, client, h, 0), putAndGet(r.Ctx, client, h, h.Size()-16*KiB)))
			require.NoError(b, errors.Join(rig.CheckBytes(slice.Bytes()[:16*KiB], 0, 16*KiB), slice.Release()))
			require.Equal(b, before, b.Server.Sim.Count("Register"))
		}
		assert.InDelta(b, size, b.Server.Sim.Live().Pinned, 16*MiB)
	})
}

func TestWindowAboveWhatTheDeviceBinds(t *testing.T) {
	const size = 5<<30 + 12345
	for name, c := range map[string]struct {
		profile  simdev.Profile
		lacking  wire.Features
		onDevice bool
	}{
		"a key for each span":            {simdev.MLX5(), 0, true},
		"a peer that takes one key":      {simdev.MLX5(), wire.KeySpans, true},
		"registered in pieces":           {withMaxRegion(simdev.MLX5(), 1<<30), 0, true},
		"in pieces, with no windows":     {withMaxRegion(simdev.CXGB4(), 1<<30), 0, true},
		"in pieces, and one key at most": {withMaxRegion(simdev.MLX5(), 1<<30), wire.KeySpans, false},
	} {
		t.Run(name, func(t *testing.T) {
			rig.InBubble(t, c.profile, rig.Strict, func(b *rig.Bubble) {
				r := b.Messages()
				r.Client.Lack(c.lacking)
				store, local := sparse(r, size), r.Kept(r.Client, 1, 64*KiB)
				require.NoError(b, b.Server.Pin(r.Ctx, store))
				client, server := r.Pair()
				w, h := r.Open(server, store, conn.MayGet|conn.MayPut)
				require.Equal(b, c.onDevice, w.OnDevice())

				// Each of these lies across the end of a span, or at the end of the window.
				for _, offset := range []int{1<<29 - 100, 1<<30 - 100, 2<<30 - 100, 4<<30 - 1, size - 64*KiB} {
					require.NoError(b, client.PutBatch(r.Ctx, h, local, []conn.Segment{{Remote: offset, Size: 64 * KiB}}))
					require.NoError(b, rig.CheckBytes(store.Bytes()[offset:][:64*KiB], 1, 64*KiB))
					back := make([]byte, 64*KiB)
					require.NoError(b, errors.Join(client.Get(r.Ctx, h, offset, back), rig.CheckBytes(back, 1, 64*KiB)))

					// So may the bytes that its owner sends.
					part := store.Slice(offset, offset+64*KiB)
					require.NoError(b, errors.Join(r.Transfer(server, client, part, r.Kept(r.Client, 0, 64*KiB)), part.Release()))
				}
				assert.Equal(b, c.onDevice, client.Stats().OneSided.Bytes == 10*64*KiB)
				assert.EqualValues(b, 5*64*KiB, server.Stats().Direct.Bytes)
			})
		})
	}
}

func withMaxRegion(p simdev.Profile, n int64) simdev.Profile {
	p.MaxRegion = n
	return p
}

const storeSize = 1 << 30

// storeServer prints its address, and gives each client a window of one pinned mapping. For
// each line of input it prints how many windows its library serves, and what it has copied.
var storeServer = testbed.NewRole("store server", func([]string) error {
	ctx := context.Background()
	t, err := conn.NewTransport(conn.Config{Mode: conn.RequireRDMA, Device: "rxe0"})
	if err != nil {
		return err
	}
	store, err := t.Alloc(storeSize)
	if err != nil {
		return err
	}
	l, err := t.ListenMessages("tcp", "127.0.0.1:0")
	if err = errors.Join(err, t.Pin(ctx, store)); err != nil {
		return err
	}
	fmt.Println(l.Addr())
	go func() {
		for c, err := l.Accept(); err == nil; c, err = l.Accept() {
			go serveStore(ctx, c, store)
		}
	}()
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		fmt.Println(t.Stats().Total.LibraryWindows, t.Stats().Total.BytesCopied)
	}
	return nil
})

// serveStore returns when the client closes. The client misses its handle if a step fails.
func serveStore(ctx context.Context, c *conn.MessageConn, store conn.Buffer) {
	defer c.Close()
	if w, err := c.Expose(ctx, rig.Whole(store), conn.MayGet|conn.MayPut); err == nil {
		encoded, _ := w.Handle().MarshalBinary()
		_ = c.Send(ctx, encoded)
		_, _ = c.ReceiveInto(ctx, nil)
	}
}

func TestGuestHundredClientsShareOnePinnedGiB(t *testing.T) {
	testbed.Guest(t)
	const clients = 100
	server := storeServer.Start(t)
	address := server.Line()
	p := rig.NewParty(t, nil, conn.Config{Mode: conn.RequireRDMA, Device: "rxe0"})
	ctx, cancel := context.WithTimeout(t.Context(), testbed.Patience+time.Minute)
	defer cancel()

	conns := make([]*conn.MessageConn, clients)
	require.NoError(t, rig.InParallel(clients, 4, func(i int) (err error) {
		if conns[i], err = p.DialMessages(ctx, "tcp", address); err != nil {
			return err
		}
		var h conn.Handle
		encoded := make([]byte, 64)
		n, err := conns[i].ReceiveInto(ctx, encoded)
		return errors.Join(err, h.UnmarshalBinary(encoded[:n]), putAndGet(ctx, conns[i], h, i*(storeSize/clients)))
	}))
	server.Say("")
	const handleBytes = 18
	assert.Equal(t, fmt.Sprint(0, clients*handleBytes), server.Line())
	pinned := testbed.UsageOf(t, server.Pid).Pinned
	t.Logf("the server has pinned %d KiB beyond the mapping", (pinned-storeSize)/KiB)
	assert.GreaterOrEqual(t, pinned, int64(storeSize))
	assert.Less(t, pinned, int64(storeSize+storeSize/10))
	for _, c := range conns {
		require.NoError(t, c.Close())
	}
	require.NoError(t, server.Wait())
}
