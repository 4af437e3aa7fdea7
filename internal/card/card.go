// Package card describes what a device has been found to do and to cost. Package rdma
// finds that out and installs the hooks here, so that its own API need not grow.
// Package rc calls them.
package card

import (
	"context"
	"time"
)

// LoansIdleFor is how long pinned memory outlasts its last use while nobody is short of it.
// On a card, a registration is a command to the firmware, which a pause should not cost.
const LoansIdleFor = 15 * time.Second

// A Feature is something that a link can do without, at a cost in speed or in
// protection. Its value is the key in conn.Stats, and the metric's label.
type Feature string

// The first three are lacking in a device, and the others are refused now and then.
const (
	Windows         Feature = "windows"
	Inline          Feature = "inline"
	RelaxedOrdering Feature = "relaxed_ordering"
	Staging         Feature = "staging"
	Keys            Feature = "keys"
	WindowKeys      Feature = "window_keys"
	LargeRings      Feature = "large_rings"
)

// Features lists them all.
func Features() []Feature {
	return []Feature{Windows, Inline, RelaxedOrdering, Staging, Keys, WindowKeys, LargeRings}
}

// A Fault is a feature that a device claims, or is expected to have, and that failed.
type Fault struct {
	Feature Feature
	Err     error
}

// A Report is what connections get on one device, and what they cost.
type Report struct {
	SendDepth int     // SendDepth is the most requests that a send queue holds.
	Inline    int     // Inline is the longest inline frame, header included, or 0.
	Windows   bool    // Windows says that keys are bound to one queue pair.
	Faults    []Fault // Faults are the features that have failed so far.

	RingBytes int64 // RingBytes is the measured locked memory of one connection's queues.
	IdleBytes int64 // IdleBytes is that of one idle connection: its rings and its floor.

	Budget      int64 // Budget is the most that the Host may pin, under the limits of now.
	Connections int64 // Connections is how many idle ones the budget holds on this device.
}

// Hooks reach into package rdma. The type parameters stand for its types of the same
// names, which this package cannot import.
type Hooks[Host, QueuePair, Buffer, Memory, Pin, Target any] struct {
	// Examine probes a device, unless that was done lately.
	Examine func(h *Host, device string) (Report, error)

	// Faults returns those of q's device. It does not block.
	Faults func(q *QueuePair) []Fault

	// ExposeRelaxed is QueuePair.Expose with relaxed ordering. The peer must write each
	// byte once, and then send a frame.
	ExposeRelaxed func(q *QueuePair, least, most int) (*Target, error)

	// Pin and Grant are QueuePair's, for a caller that holds a connection's lock. further
	// is as in a [Grant], and implies its Again.
	Pin   func(q *QueuePair, m *Memory, further bool) Attempt[*Pin]
	Grant func(q *QueuePair, m *Memory, part []byte, g Grant) Attempt[*Target]

	// KeyBits returns 0 if one key can open n bytes of m. Otherwise each 1<<KeyBits of
	// them should have their own.
	KeyBits func(q *QueuePair, m *Memory, n int) int

	// Keep registers all of m with each device that the selector matches, until m is closed.
	Keep func(ctx context.Context, h *Host, m *Memory, selector string, commit func() bool) error

	// Used says how long ago a borrower that fills b again and again last did so. Its pool
	// would otherwise take it to have been idle since it was borrowed.
	Used func(b *Buffer, ago time.Duration)

	// Pressure says what borrowers should give back, because memory has just been refused.
	Pressure func(h *Host) (loans, keys bool)

	Usage func(h *Host) Usage
}

// someHooks is met by Hooks alone, whatever its type arguments.
type someHooks interface{ isHooks() }

func (Hooks[_, _, _, _, _, _]) isHooks() {}

var installed someHooks

// Install records the hooks. Package rdma calls it once, as it is initialised.
func Install[Host, QueuePair, Buffer, Memory, Pin, Target any](hooks Hooks[Host, QueuePair, Buffer, Memory, Pin, Target]) {
	installed = hooks
}

// Installed returns the hooks. It panics unless its type arguments are rdma's.
func Installed[Host, QueuePair, Buffer, Memory, Pin, Target any]() Hooks[Host, QueuePair, Buffer, Memory, Pin, Target] {
	return installed.(Hooks[Host, QueuePair, Buffer, Memory, Pin, Target])
}
