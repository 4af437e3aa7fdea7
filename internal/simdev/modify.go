package simdev

import (
	"fmt"
	"syscall"

	"github.com/verbline/verbline/internal/verbs"
)

// Each transition needs these attributes besides the state.
const (
	initMask = verbs.MaskAccess | verbs.MaskPKeyIndex | verbs.MaskPort
	rtrMask  = verbs.MaskPath | verbs.MaskMTU | verbs.MaskDestQP | verbs.MaskRecvPSN |
		verbs.MaskMaxReadsIn | verbs.MaskMinRNRTimer
	rtsMask = verbs.MaskSendPSN | verbs.MaskTimeout | verbs.MaskRetryCount | verbs.MaskRNRRetry |
		verbs.MaskMaxReadsOut
)

const psnMask = 1<<24 - 1

type transition struct{ from, to verbs.QPState }

type masks struct{ required, optional verbs.QPMask }

var transitions = map[transition]masks{
	{verbs.StateReset, verbs.StateInit}: {initMask, 0},
	{verbs.StateInit, verbs.StateInit}:  {0, initMask},
	{verbs.StateInit, verbs.StateRTR}:   {rtrMask, verbs.MaskAccess | verbs.MaskPKeyIndex},
	{verbs.StateRTR, verbs.StateRTS}:    {rtsMask, verbs.MaskAccess | verbs.MaskMinRNRTimer},
	{verbs.StateRTS, verbs.StateRTS}:    {0, verbs.MaskAccess | verbs.MaskMinRNRTimer},
}

// On iWARP there is no path to give, and only rdma_cm can reach RTS.
var iwarpTransitions = map[transition]masks{
	{verbs.StateReset, verbs.StateInit}: {0, initMask},
	{verbs.StateInit, verbs.StateInit}:  {0, initMask},
	{verbs.StateInit, verbs.StateRTR}:   {0, initMask},
	{verbs.StateRTS, verbs.StateRTS}:    {0, verbs.MaskAccess},
}

func modifyCall(to verbs.QPState) call {
	switch to {
	case verbs.StateInit:
		return callModifyInit
	case verbs.StateRTR:
		return callModifyRTR
	case verbs.StateRTS:
		return callModifyRTS
	case verbs.StateError:
		return callModifyError
	default:
		return callModifyReset
	}
}

func (q *qp) Modify(attr *verbs.QPAttr, mask verbs.QPMask) error {
	q.f.mu.Lock()
	defer q.f.unlock()
	if err := q.usable(q, "Modify"); err != nil {
		return err
	}
	a := q.d.a
	next := merge(q.attr, attr, mask)
	kind := modifyCall(next.State)
	if mask == 0 {
		kind = modifyCall(attr.State)
	}
	if err := a.host.faults.check(kind, syscall.EINVAL); err != nil {
		return err
	}
	ending := next.State == verbs.StateError || next.State == verbs.StateReset
	switch {
	case q.d.removed && (a.RemovalIsFatal || !ending):
		return syscall.EIO
	case mask == 0:
		return nil
	case q.dead() && (!ending || mask&verbs.MaskState == 0):
		return syscall.EINVAL // This is not misuse, since the error may have come at any moment.
	case q.id != nil && q.id.ended && q.path() != pathOpen:
		return syscall.EINVAL // All iWARP is held to cxgb4, which takes no change while it waits to close.
	}
	problem := q.checkMask(next.State, mask&^verbs.MaskState)
	if problem == "" {
		problem = a.checkAttr(&next, mask)
	}
	if problem != "" {
		return q.misuse(q, syscall.EINVAL, kind.String()+": "+problem)
	}
	switch next.State {
	case verbs.StateError:
		q.fail()
	case verbs.StateReset:
		q.reset()
		q.cq.scrub(q)
	default:
		if a.LowersMTU {
			next.MTU = min(next.MTU, a.MTU)
		}
		q.attr = next
		q.f.retryStalled()
	}
	return nil
}

func (q *qp) checkMask(to verbs.QPState, mask verbs.QPMask) string {
	table := transitions
	if q.d.a.IWARP {
		table = iwarpTransitions
	}
	m, ok := table[transition{q.attr.State, to}]
	missing, surplus := m.required&^mask, mask&^(m.required|m.optional)
	switch {
	case !ok && to != verbs.StateError && to != verbs.StateReset:
		return fmt.Sprintf("no way from state %d to state %d", q.attr.State, to)
	case missing != 0:
		return fmt.Sprintf("missing mask bits %#x", missing)
	case surplus != 0:
		return fmt.Sprintf("surplus mask bits %#x", surplus)
	}
	return ""
}

func (a *adapter) checkAttr(attr *verbs.QPAttr, mask verbs.QPMask) string {
	hasPath := mask&verbs.MaskPath != 0
	_, hasGID := a.gid(int(attr.Path.SGIDIndex))
	switch {
	case mask&verbs.MaskPort != 0 && attr.Port != onlyPort, hasPath && attr.Path.Port != onlyPort:
		return "no such port"
	case int(attr.PKeyIndex) >= len(a.PKeys):
		return "partition key index past the table"
	case hasPath && !attr.Path.Global && (a.roce() || a.GRHRequired):
		return "the port needs a global route"
	case hasPath && attr.Path.Global && !hasGID:
		return "unusable source GID index"
	case mask&verbs.MaskMTU != 0 && (attr.MTU < 256 || attr.MTU > 4096 || attr.MTU != powerOfTwo(attr.MTU)):
		return fmt.Sprintf("no such MTU as %d", attr.MTU)
	case attr.RetryCount > 7 || attr.RNRRetry > 7 || attr.Timeout > 31 || attr.MinRNRTimer > 31:
		return "a retry count or timer is out of range"
	}
	return a.checkReads(attr.MaxReadsIn, attr.MaxReadsOut)
}

func (a *adapter) checkReads(in, out uint8) string {
	if int(in) > a.MaxReadsIn || int(out) > a.MaxReadsOut {
		return fmt.Sprintf("read depths of %d in and %d out exceed %d and %d", in, out, a.MaxReadsIn, a.MaxReadsOut)
	}
	return ""
}

// merge returns attr with the masked fields of from.
func merge(attr verbs.QPAttr, from *verbs.QPAttr, mask verbs.QPMask) verbs.QPAttr {
	assign(mask&verbs.MaskState, &attr.State, from.State)
	assign(mask&verbs.MaskAccess, &attr.Access, from.Access)
	assign(mask&verbs.MaskPKeyIndex, &attr.PKeyIndex, from.PKeyIndex)
	assign(mask&verbs.MaskPort, &attr.Port, from.Port)
	assign(mask&verbs.MaskPath, &attr.Path, from.Path)
	assign(mask&verbs.MaskMTU, &attr.MTU, from.MTU)
	assign(mask&verbs.MaskTimeout, &attr.Timeout, from.Timeout)
	assign(mask&verbs.MaskRetryCount, &attr.RetryCount, from.RetryCount)
	assign(mask&verbs.MaskRNRRetry, &attr.RNRRetry, from.RNRRetry)
	assign(mask&verbs.MaskRecvPSN, &attr.RecvPSN, from.RecvPSN&psnMask)
	assign(mask&verbs.MaskSendPSN, &attr.SendPSN, from.SendPSN&psnMask)
	assign(mask&verbs.MaskMaxReadsOut, &attr.MaxReadsOut, from.MaxReadsOut)
	assign(mask&verbs.MaskMaxReadsIn, &attr.MaxReadsIn, from.MaxReadsIn)
	assign(mask&verbs.MaskMinRNRTimer, &attr.MinRNRTimer, from.MinRNRTimer)
	assign(mask&verbs.MaskDestQP, &attr.DestQP, from.DestQP)
	return attr
}

func assign[T any](bit verbs.QPMask, field *T, value T) {
	if bit != 0 {
		*field = value
	}
}
