package conformance

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
)

func TestThousandsOfCallersShareOneConnection(t *testing.T) {
	onEach(t, map[string]medium{
		"RoCE":  {newRig: rig.Simulated(simdev.MLX5()), pins: true},
		"iWARP": {newRig: rig.Simulated(simdev.CXGB4()), pins: true},
		"TCP":   {newRig: rig.TCPOnly},
	}, func(t *testing.T, m medium) { serveCrowd(t, m, 3000) })
}

// There are more callers than operations that may be under way, so some wait to start.
func TestDeviceHundredsOfCallersShareOneConnection(t *testing.T) {
	testbed.EachDevice(t, func(t *testing.T, device string) {
		serveCrowd(t, medium{newRig: rig.Requiring(device), pins: true}, 400)
	})
}

// A crowd is many callers on one connection. Each has 8 bytes of the peer's window,
// after the counter that they all share.
type crowd struct {
	*rig.MessageRig
	client *conn.MessageConn
	memory conn.Buffer
	handle conn.Handle

	fetched        sync.Map // Its keys are the values that FetchAdd has returned.
	added, perhaps atomic.Uint64
}

// A caller makes one kind of call again and again, until that fails.
type caller struct {
	kind   string
	rounds atomic.Int64
	ended  chan struct{}
	err    error
}

// serveCrowd keeps every caller busy until the slowest has had its turns. One that
// starved would therefore never have them, however fast the machine.
func serveCrowd(t *testing.T, m medium, size int) {
	c := &crowd{MessageRig: rig.NewMessageRig(m.newRig(t, conn.Config{}), m.pins)}
	client, server := c.Pair()
	c.client = client
	c.memory, c.handle = c.Expose(server, 8*(1+size), rig.MayAll)

	var staying, leaving []*caller
	var cancels []context.CancelFunc
	for i := range size {
		who := &caller{ended: make(chan struct{})}
		ctx, cancel := context.WithCancel(c.Ctx)
		t.Cleanup(cancel)
		if i%5 == 0 {
			leaving, cancels = append(leaving, who), append(cancels, cancel)
		} else {
			staying = append(staying, who)
		}
		var call func(context.Context) error
		who.kind, call = c.callOf(i)
		go who.repeat(ctx, call)
	}

	c.awaitRounds(slices.Concat(leaving, staying))
	for _, cancel := range cancels {
		cancel()
	}
	c.awaitEnd(leaving, context.Canceled)
	c.awaitRounds(staying) // Those that left must not have taken the others' wake-ups with them.

	assert.Equal(t, m.pins, client.Info().RDMA)
	assert.Equal(t, m.pins, client.Stats().OneSided.Bytes > 0, "whether the device did Puts and Gets")
	assert.Zero(t, client.Stats().Failovers)

	// Close gives up on what is in flight after a second, which a busy machine may need.
	if err := client.Close(); !errors.Is(err, os.ErrDeadlineExceeded) && !errors.Is(err, conn.ErrUnknownOutcome) {
		assert.NoError(t, err)
	}
	c.awaitEnd(staying, net.ErrClosed)
	require.NoError(t, server.Close())
	require.NoError(t, c.memory.Wait(c.Ctx))
	counter := rig.Numbers[uint64](c.memory)[0]
	assert.GreaterOrEqual(t, counter, c.added.Load())
	assert.LessOrEqual(t, counter, c.added.Load()+c.perhaps.Load())
}

func (who *caller) repeat(ctx context.Context, call func(context.Context) error) {
	defer close(who.ended)
	for {
		who.err = call(ctx)
		if who.err != nil {
			return
		}
		who.rounds.Add(1)
	}
}

// awaitRounds waits until each of the callers has made a whole round from now on.
func (c *crowd) awaitRounds(callers []*caller) {
	goals := make([]int64, len(callers))
	for i, who := range callers {
		goals[i] = who.rounds.Load() + 2 // The first may be nearly over.
	}
	for i, who := range callers {
		testbed.Eventually(c, "a caller of "+who.kind+" has had its turn", func() bool {
			select {
			case <-who.ended:
				require.FailNow(c, "a caller ended early", "%s: %v", who.kind, who.err)
			default:
			}
			return who.rounds.Load() >= goals[i]
		})
	}
}

func (c *crowd) awaitEnd(callers []*caller, cause error) {
	for _, who := range callers {
		rig.Within(c, who.ended)
		require.ErrorIs(c, who.err, cause, who.kind)
	}
}

// groupSize callers in a row are of one kind. An operation waits for those of other kinds
// before it, so a finer mix would cost a round trip for each.
const groupSize = 25

// callOf returns what caller i does in each round. A wrong result is an error.
func (c *crowd) callOf(i int) (kind string, call func(context.Context) error) {
	offset := 8 * (1 + i)
	// Expose and Revoke do not queue behind operations. Many callers that did nothing else
	// would make nearly all the rounds, so most keep pace by a Get.
	switch group := i / groupSize % 4; {
	case i < 2:
		return "Expose and Revoke", c.exposer(func(context.Context) error { return nil })
	case group == 0:
		return "Expose, Get and Revoke", c.exposer(c.getter(offset))
	case group == 1:
		return "Get", c.getter(offset)
	case group == 2:
		return "Put and Flush", c.putter(offset)
	}
	return "FetchAdd", c.add
}

func (c *crowd) getter(offset int) func(context.Context) error {
	want := testbed.Bytes(offset, 8)
	copy(c.memory.Bytes()[offset:], want)
	return func(ctx context.Context) error {
		got := make([]byte, 8)
		err := c.client.Get(ctx, c.handle, offset, got)
		if err == nil && !bytes.Equal(want, got) {
			return fmt.Errorf("got %x at %d, where %x lies", got, offset, want)
		}
		return err
	}
}

func (c *crowd) putter(offset int) func(context.Context) error {
	place, value := &rig.Numbers[uint64](c.memory)[offset/8], uint64(offset)<<32
	return func(ctx context.Context) error {
		value++
		if err := c.client.Put(ctx, c.handle, offset, binary.NativeEndian.AppendUint64(nil, value)); err != nil {
			return err
		}
		err := c.client.Flush(ctx)
		if there := atomic.LoadUint64(place); err == nil && there != value {
			return fmt.Errorf("%#x lies at %d after a Flush of %#x", there, offset, value)
		}
		return err
	}
}

func (c *crowd) add(ctx context.Context) error {
	old, err := c.client.FetchAdd(ctx, c.handle, 0, 1)
	if errors.Is(err, conn.ErrUnknownOutcome) {
		c.perhaps.Add(1)
	}
	if err != nil {
		return err
	}
	c.added.Add(1)
	_, twice := c.fetched.LoadOrStore(old, true)
	if twice {
		return fmt.Errorf("%d was fetched twice", old)
	}
	return nil
}

func (c *crowd) exposer(meanwhile func(context.Context) error) func(context.Context) error {
	own := c.Kept(c.Client, 0, 64)
	return func(ctx context.Context) error {
		part := rig.Whole(own)
		w, err := c.client.Expose(ctx, part, conn.MayGet)
		if err != nil {
			assert.NoError(c, part.Release(), "a failed call leaves the buffer with its caller")
		} else {
			err = cmp.Or(meanwhile(ctx), w.Revoke(ctx))
		}
		// Whatever the calls returned, the window must let go of the memory.
		assert.NoError(c, own.Wait(c.Ctx))
		return err
	}
}
