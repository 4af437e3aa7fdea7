package eager

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestPeerThatBreaksTheCreditRuleIsRefused(t *testing.T) {
	type arrival struct {
		grant bool
		Stamp
	}
	const size = 2 // the least, in SlotUnits
	for want, arrivals := range map[string][]arrival{
		"a frame without a credit":            {{}, {}, {}},
		"a grant without the grant credit":    {{true, Stamp{Credits: 1, Size: size}}, {true, Stamp{Credits: 2, Size: size}}},
		"a grant that gives no credit":        {{true, Stamp{Size: size}}},
		"a grant credit that was never spent": {{false, Stamp{Grants: true, Size: size}}},
		"credits for 65 slots of 256 bytes":   {{false, Stamp{Credits: MaxSlots - 3, Size: size}}, {false, Stamp{Credits: MaxSlots - 2, Size: size}}},
		"credits for 4 slots of 128 bytes":    {{false, Stamp{Credits: 1, Size: size - 1}}},
		"credits for 259 slots of 256 bytes":  {{false, Stamp{Credits: 1, Size: size}}, {false, Stamp{Size: size}}}, // a total that goes back
	} {
		c, last := NewCredits(3, size*SlotUnit), len(arrivals)-1
		for _, a := range arrivals[:last] {
			require.NoError(t, c.Arrived(a.grant, a.Stamp), want)
		}
		assert.EqualError(t, c.Arrived(arrivals[last].grant, arrivals[last].Stamp), want)
	}
}

func TestRoomFollowsTheOrderOfPosting(t *testing.T) {
	sender, receiver := NewCredits(4, 128), NewCredits(4, 128)
	for _, sizes := range [][]int{{8192}, {8192, 256}} {
		for _, size := range sizes {
			receiver.Posted(size)
		}
		require.NoError(t, sender.Arrived(false, receiver.Spend(false)))
	}
	var rooms []int
	for sender.Room() > 0 {
		rooms = append(rooms, sender.Room())
		sender.Spend(false)
	}
	// The seventh slot is the grant's. Slots announced together count as the smallest.
	assert.Equal(t, []int{128, 128, 128, 128, 8192, 256}, rooms)
}

func TestGrantCreditGoesBackWithTheNextFrameEvenAsALoanEnds(t *testing.T) {
	c := NewCredits(8, SlotUnit)
	require.NoError(t, c.Arrived(true, Stamp{Credits: 1, Size: 1}))
	require.True(t, c.Wants(2))
	c.Posted(SlotUnit)
	assert.False(t, c.Wants(2))
	assert.Equal(t, Stamp{Grants: true, Size: 1}, c.Spend(false))
}

// A pair passes frames that carry no payload.
type pair [2]struct {
	Credits
	Window
}

func newPair(slots int) *pair {
	p := new(pair)
	for i := range p {
		p[i].Credits, p[i].Window = NewCredits(slots, SlotUnit), NewWindow(1<<20, 1<<20)
	}
	return p
}

func (p *pair) step(t *testing.T, from int, ready bool) Kind {
	kind := Next(&p[from].Credits, &p[from].Window, ready)
	if to := &p[1-from]; kind != Nothing {
		slots := to.posted()
		require.NoError(t, to.Arrived(kind == Grant, p[from].Spend(kind == Grant)))
		for to.Wants(slots) {
			to.Posted(SlotUnit)
		}
	}
	return kind
}

func TestPingPongNeedsNoGrants(t *testing.T) {
	p := newPair(4)
	for i := range 1000 {
		require.Equal(t, Own, p.step(t, i%2, true))
		require.Equal(t, Nothing, p.step(t, 1-i%2, false))
	}
}

func TestStreamIsGrantedCreditBeforeItStallsAndNotEveryFrame(t *testing.T) {
	p, grants := newPair(16), 0
	for range 800 {
		require.Equal(t, Own, p.step(t, 0, true))
		if p.step(t, 1, false) == Grant {
			grants++
		}
	}
	assert.Equal(t, 100, grants)
}

// Whatever a peer sends, it is refused or the state stays within its bounds, and
// this side soon has nothing more to say.
func FuzzHostilePeer(f *testing.F) {
	f.Add([]byte{0, 1, 1, 5, 0, 9, 1, 3, 2, 0, 0, 9, 6, 3, 1, 1, 0, 9})
	f.Add([]byte{12, 60, 255, 16, 0, 255, 16, 60, 1, 0, 200, 0})
	f.Fuzz(func(t *testing.T, script []byte) {
		const slots, size = 4, 16
		c, w := NewCredits(slots, SlotUnit), NewWindow(size, size)
		for ; len(script) >= 6; script = script[6:] {
			flag := func(bit int) bool { return script[0]>>bit&1 != 0 }
			limit, acked := w.Limit(), w.Acked()
			if c.Arrived(flag(0), Stamp{Credits: script[1], Grants: flag(1), Size: script[2]}) != nil ||
				w.Receive(int(int8(script[3]))) != nil ||
				w.Reported(Report{Ack: uint64(script[4]), Limit: uint64(script[5]), AckNow: flag(2)}) != nil {
				return
			}
			require.LessOrEqual(t, w.Unread(), size)
			require.LessOrEqual(t, c.held(), MaxSlots)
			require.True(t, w.Limit() >= limit && w.Acked() >= acked && w.Acked() <= w.Sent(), "%+v", w)
			if flag(3) {
				c.Recalled()
			}
			if flag(4) {
				w.Read(w.Unread())
			}
			if flag(5) {
				w.Write(int(w.Limit() - w.Written()))
			}
			for c.Wants(slots) {
				c.Posted(SlotUnit)
			}
			require.Equal(t, slots, c.posted())

			for known := c.held(); ; known-- {
				kind := Next(&c, &w, w.Unsent() > 0)
				if kind == Nothing {
					break
				}
				require.Positive(t, known, "a frame for a slot that was never announced")
				if kind == Own {
					require.GreaterOrEqual(t, c.Room(), SlotUnit)
					w.Send(1)
				}
				c.Spend(kind == Grant)
				w.Report()
			}
		}
	})
}
