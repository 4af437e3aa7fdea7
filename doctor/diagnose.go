package doctor

import (
	"errors"
	"io/fs"
	"net"
	"strings"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/rdma"
)

// A diagnosis is a cause, with its remedies.
type diagnosis struct {
	cause    string
	remedies []Remedy
}

func (d diagnosis) isMemory() bool {
	return d.cause == lockLimit().cause || d.cause == smallBudget().cause
}

// diagnose finds the cause of an error that the earlier checks did not predict.
func diagnose(err error) diagnosis { return diagnoseOn("", err) }

// diagnoseOn is diagnose with advice that fits a protocol.
func diagnoseOn(protocol string, err error) diagnosis {
	why, memory := new(conn.FallbackError), new(rdma.MemoryError)
	errors.As(err, &why)
	switch {
	case strings.Contains(err.Error(), "rdma cgroup"): // In a loopback it may arrive only as text.
		return rdmaCgroup()
	case errors.As(err, &memory), why.Reason == conn.ReasonMemory:
		if namesLockLimit(err) {
			return lockLimit()
		}
		return smallBudget()
	case namesLockLimit(err): // Some drivers report rings that they cannot pin as an invalid argument.
		return lockLimit()
	case why.Reason == conn.ReasonOverload:
		return overload()
	case errors.Is(err, rdma.ErrNoRC):
		return noRC()
	case errors.Is(err, rdma.ErrNoLibrary):
		return noLibrary()
	case errors.Is(err, fs.ErrPermission):
		return noPermission()
	case why.Reason == conn.ReasonNoRoute:
		return noRoute()
	case why.Reason == conn.ReasonPath:
		return deadPath(protocol)
	case why.Reason == conn.ReasonIncompatible, why.Reason == conn.ReasonPlainPeer:
		return incompatible()
	case why.Reason == "" && (errors.Is(err, errNoLoopback) || isDialError(err)):
		return noTCP()
	}
	return deviceFailed()
}

// namesLockLimit reads the text, since the listener's errors and logged ones are only that.
func namesLockLimit(err error) bool { return strings.Contains(err.Error(), "locked-memory limit") }

// refusedBy diagnoses a reason that the peer gave.
func refusedBy(reason conn.Reason) diagnosis {
	switch reason {
	case conn.ReasonProxy:
		return proxy()
	case conn.ReasonIncompatible:
		return incompatible()
	case conn.ReasonOverload:
		return overload()
	}
	return peerUnable()
}

func isDialError(err error) bool {
	var op *net.OpError
	return errors.As(err, &op) && op.Op == "dial"
}

// describe returns err's text, without any advice to run the doctor.
func describe(err error) string {
	if why := new(conn.FallbackError); errors.As(err, &why) {
		err = why
	}
	text := err.Error()
	if op := new(rdma.OpError); errors.As(err, &op) && strings.Contains(op.Hint, "verbline doctor") {
		text = strings.Replace(text, " ("+op.Hint+")", "", 1)
	}
	return text
}
