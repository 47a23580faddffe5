"""From a call's arguments to a program for the executor: conversion, planning and the plan cache."""
