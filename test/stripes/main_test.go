package stripes

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/pages"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
)

const KiB, MiB = rig.KiB, rig.MiB

// hop is a rail's latency, where it has any.
const hop = 10 * time.Microsecond

func TestMain(m *testing.M) { rig.Main(m) }

// A pair is a message connection between two simulated hosts.
type pair struct {
	*rig.MessageRig
	bubble         *rig.Bubble
	client, server *conn.MessageConn
	ports          int
}

func times(n int, port simdev.Profile) []simdev.Profile { return slices.Repeat(rig.Devices(port), n) }

func connect(b *rig.Bubble) *pair {
	p := &pair{MessageRig: b.Messages(), bubble: b, ports: len(b.Server.Sim.DeviceNames())}
	p.client, p.server = p.Pair()
	return p
}

// between runs test on a connection between hosts with the same ports.
func between(t *testing.T, ports []simdev.Profile, client, server conn.Config, test func(*pair)) {
	rig.VirtualTime.Run(t, func(t *testing.T) {
		test(connect(rig.VirtualTime.NewBubbleOn(t, rig.NewFabric(t), rig.Apart(ports...), rig.Apart(ports...), client, server)))
	})
}

// striped runs test on a strict connection that has a rail on each of the ports.
func striped(t *testing.T, ports []simdev.Profile, test func(*pair)) {
	stripedUnder(t, rig.VirtualTime, ports, test)
}

func stripedUnder(t *testing.T, clock *rig.Clock, ports []simdev.Profile, test func(*pair)) {
	clock.OnRails(t, ports, rig.Strict, func(b *rig.Bubble) {
		p := connect(b)
		p.Widen(p.client, p.server, len(ports))
		test(p)
		require.Zero(t, b.Client.Stats().Total.TCP)
		require.Zero(t, b.Server.Stats().Total.TCP)
	})
}

// kinds are devices with and without memory windows, and one for iWARP.
var kinds = rig.Devices(simdev.MLX5(), simdev.QIB(), simdev.CXGB4())

func onEachKind(t *testing.T, test func(*testing.T, simdev.Profile)) {
	for _, port := range kinds {
		t.Run(port.Name, func(t *testing.T) { test(t, port) })
	}
}

// onEachKindByTurns runs test for the kinds of device and n variants, as far as [passedOver] allows.
func onEachKindByTurns(t *testing.T, n int, test func(t *testing.T, port simdev.Profile, variant int)) {
	for i, port := range kinds {
		for variant := range n {
			if !passedOver(i, variant) {
				t.Run(fmt.Sprint(port.Name, "/", variant), func(t *testing.T) { test(t, port, variant) })
			}
		}
	}
}

// rail returns the first rail for 0, and another for each number after that.
func (p *pair) rail(i int) rig.Rail {
	return p.bubble.Rail((p.bubble.RailOfMessages(p.client) + i) % p.ports)
}

// pace gives every rail a latency and a rate.
func (p *pair) pace() {
	p.Fabric.SetLink(simdev.Link{Latency: hop})
	for i := range p.ports {
		p.rail(i).Delay(hop, 100)
	}
	time.Sleep(2 * time.Second) // The speeds that were measured without them are forgotten.
}

// A traffic moves bytes from a buffer of the client's to one of the server's, or back.
type traffic struct {
	*pair
	local, remote conn.Buffer
	window        *conn.Window
	handle        conn.Handle
	segments      []conn.Segment
	model         conn.Buffer // If the segments may overlap, what they should lead to is worked out here.
	seed          int
}

// blank returns a buffer that lasts until the test ends.
func (p *pair) blank(owner *rig.Party, size int) conn.Buffer {
	b, err := owner.Alloc(size)
	require.NoError(p, err)
	p.Cleanup(func() { require.NoError(p, b.Release()) })
	return b
}

func (p *pair) newTraffic(size int) *traffic {
	tr := &traffic{pair: p, local: p.blank(p.Client, size), remote: p.blank(p.Server, size), segments: rig.Scattered(size/(32*KiB), 32*KiB)}
	tr.window, tr.handle = p.Open(p.server, tr.remote, conn.MayGet|conn.MayPut)
	return tr
}

// noise is copied from. It lies outside the heap, where the race detector would follow each byte.
var noise = sync.OnceValue(func() []byte {
	p, err := pages.Map(3 * MiB)
	if err != nil {
		panic(err)
	}
	_, _ = testbed.NewStream(1).Read(p)
	return p
})

// fill returns the bytes that the latest refill has repeated.
func (tr *traffic) fill() []byte { return noise()[tr.seed%1000*1021:] }

// refill gives b bytes that no buffer has had lately.
func (tr *traffic) refill(b conn.Buffer) {
	tr.seed++
	for p := b.Bytes(); len(p) > 0; {
		p = p[copy(p, tr.fill()):]
	}
}

func same(a, b []byte) error {
	if !bytes.Equal(a, b) {
		return errors.New("wrong data")
	}
	return nil
}

func (tr *traffic) put() error { return tr.batch(rig.PutBatch, tr.local) }

func (tr *traffic) get() error { return tr.batch(rig.GetBatch, tr.remote) }

// batch checks in place where it can, since copies on the heap are slow under the race detector.
func (tr *traffic) batch(b rig.Batch, source conn.Buffer) error {
	tr.refill(source)
	check := tr.checkApart
	if len(tr.model.Bytes()) > 0 {
		check = tr.predict(b)
	}
	err := b.Call(tr.client, tr.Ctx, tr.handle, tr.local, tr.segments)
	if err == nil {
		err = check()
	}
	for part := range slices.Chunk(source.Bytes(), len(tr.fill())) {
		err = cmp.Or(err, same(part, tr.fill()[:len(part)]))
	}
	return err
}

func (tr *traffic) checkApart() (err error) {
	for _, s := range tr.segments {
		err = cmp.Or(err, same(tr.local.Bytes()[s.Local:][:s.Size], tr.remote.Bytes()[s.Remote:][:s.Size]))
	}
	return err
}

// tangle gives the batches segments that may overlap.
func (tr *traffic) tangle(segments []conn.Segment) {
	tr.segments, tr.model = segments, tr.blank(tr.Client, len(tr.local.Bytes()))
}

// predict plays the segments in turn on the model, and returns a check of the batch's destination.
func (tr *traffic) predict(b rig.Batch) (check func() error) {
	from, to, model := tr.remote.Bytes(), tr.local.Bytes(), tr.model.Bytes()
	if b.Puts {
		from, to = to, from
	}
	copy(model, to)
	for _, s := range tr.segments {
		if b.Puts {
			copy(model[s.Remote:][:s.Size], from[s.Local:])
		} else {
			copy(model[s.Local:][:s.Size], from[s.Remote:])
		}
	}
	return func() error { return same(model, to) }
}

func (tr *traffic) send() error {
	tr.refill(tr.local)
	return tr.Transfer(tr.client, tr.server, tr.local, tr.remote)
}

func (tr *traffic) sendBack() error {
	tr.refill(tr.remote)
	return tr.Transfer(tr.server, tr.client, tr.remote, tr.local)
}

// moves are the kinds of traffic that are striped.
var moves = []struct {
	name string
	move func(*traffic) error
}{{"get", (*traffic).get}, {"put", (*traffic).put}, {"dialler's body", (*traffic).send}, {"listener's body", (*traffic).sendBack}}

func (tr *traffic) all() error { return rig.InTurn(tr.put, tr.get, tr.send, tr.sendBack) }

// warm repeats a move of 512 KiB or more, until the further rails have their aliases and registrations.
func (p *pair) warm(move func() error) {
	p.Helper()
	for range 3 {
		require.NoError(p, move())
		time.Sleep(20 * time.Millisecond)
	}
}

// during returns what each rail has carried during move, from the first on.
func (p *pair) during(move func() error) []int64 {
	p.Helper()
	sent := make([]int64, p.ports)
	for i := range sent {
		sent[i] = -p.rail(i).Sent()
	}
	require.NoError(p, move())
	for i := range sent {
		sent[i] += p.rail(i).Sent()
	}
	return sent
}

// keepUp repeats move for a while.
func keepUp(d time.Duration, move func() error) (err error) {
	for end := time.Now().Add(d); err == nil && time.Now().Before(end); time.Sleep(d / 4) {
		err = move()
	}
	return err
}

func (p *pair) pingPong() error {
	return errors.Join(p.client.Send(p.Ctx, nil), p.Expect(p.server, 0, 0), p.server.Send(p.Ctx, nil), p.Expect(p.client, 0, 0))
}

// longOr returns long under -every-step, and otherwise short.
func longOr[T any](long, short T) T {
	if *everyStep {
		return long
	}
	return short
}

// passedOver reports whether to leave out the case with these indices in its tables. Without
// -every-step every other combination is, which keeps each entry of each table.
func passedOver(indices ...int) bool {
	sum := 0
	for _, i := range indices {
		sum += i
	}
	return sum%2 == 1 && !*everyStep
}
